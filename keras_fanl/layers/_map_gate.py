"""A convolution from one or two maps to one gate, computed as a matrix product."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import convert_constant
from keras_fanl.layers._convolution import apply_convolution
from keras_fanl.layers._sublayers import make_uniform_initializer
from keras_fanl.types import Shape, Tensor

MAX_FOLDED_POSITIONS = 256
MAX_FOLDED_WIDTH = 32
BLOCK_WIDTH = 16


class MapGate(keras.Layer):
    """Computes sigmoid(conv(maps)) with zero "same" padding, from (B, *spatial) maps to one map.

    Convolution kernels are slow with so few channels. The trailing spatial axes, up to
    `MAX_FOLDED_POSITIONS` positions, are therefore folded into the channel axis, and the kernel is
    expanded to the equivalent banded matrix. If all axes fold, the convolution is one matrix
    product. The band of a wide last axis would be mostly zeros, so that axis is folded in blocks
    of `BLOCK_WIDTH` positions. Dynamic axes are not folded.

    Args:
        rank: The number of spatial axes.
        map_count: The number of input maps.
        kernel_size: The odd kernel size along each spatial axis.
        use_bias: Whether to add a bias.
    """

    def __init__(
        self, rank: int, map_count: int, kernel_size: int, use_bias: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rank, self.kernel_size = rank, kernel_size
        fan_in = map_count * kernel_size**rank
        kernel_shape = (*[kernel_size] * rank, map_count, 1)
        self.kernel = self.add_weight(kernel_shape, make_uniform_initializer(fan_in), name="kernel")
        self.bias = None
        if use_bias:
            self.bias = self.add_weight((1,), make_uniform_initializer(fan_in), name="bias")
        self.built = True

    def call(self, maps: list[Tensor], training: bool | None = None) -> Tensor:
        width = maps[0].shape[-1]
        if isinstance(width, int) and width > MAX_FOLDED_WIDTH:
            y = self._convolve_blocks(maps, training)
        else:
            y = self._convolve_folded(maps, training)
        return ops.sigmoid(y if self.bias is None else y + self.bias)

    def _convolve_folded(self, maps: list[Tensor], training: bool | None) -> Tensor:
        spatial_shape = ops.shape(maps[0])[1:]
        folded_sizes = _get_foldable_sizes(maps[0].shape[1:])
        unfolded_sizes = spatial_shape[: self.rank - len(folded_sizes)]
        folded_shape = (-1, *unfolded_sizes, math.prod(folded_sizes))
        x = ops.concatenate([ops.reshape(values, folded_shape) for values in maps], -1)
        kernel = self._compute_banded_kernel(folded_sizes)
        strides = (1,) * len(unfolded_sizes)
        y = apply_convolution(x, kernel, strides, training) if strides else ops.matmul(x, kernel)
        return ops.reshape(y, (-1, *spatial_shape))

    def _convolve_blocks(self, maps: list[Tensor], training: bool | None) -> Tensor:
        """Shift the last axis by the kernel's radius, so that an output block reads two blocks."""
        *leading_sizes, width = ops.shape(maps[0])[1:]
        radius = self.kernel_size // 2
        block_count = math.ceil((width + radius) / BLOCK_WIDTH)
        padded_width = block_count * BLOCK_WIDTH
        padding = [(0, 0)] * self.rank + [(radius, padded_width - width - radius)]
        block_shape = (-1, *leading_sizes, block_count, BLOCK_WIDTH)
        x = ops.concatenate([ops.reshape(ops.pad(m, padding), block_shape) for m in maps], -1)

        diagonals = self._make_diagonals(2 * BLOCK_WIDTH, BLOCK_WIDTH, 0)
        kernel = ops.tensordot(self.kernel[..., 0], diagonals, axes=[[self.rank - 1], [0]])
        window = [self.kernel_size] * (self.rank - 1)
        kernel = ops.reshape(kernel, (*window, len(maps), 2, BLOCK_WIDTH, BLOCK_WIDTH))
        kernel = ops.reshape(ops.swapaxes(kernel, -4, -3), (*window, 2, -1, BLOCK_WIDTH))
        y = apply_convolution(x, kernel, (1,) * self.rank, training)
        return ops.reshape(y, (-1, *leading_sizes, padded_width))[..., :width]

    def _make_diagonals(self, input_size: int, output_size: int, shift: int) -> Tensor:
        """Return (taps, inputs, outputs), which is 1 where input + `shift` = output + tap."""
        taps = np.arange(shift, input_size + shift)[:, None] - np.arange(output_size)
        return convert_constant(taps == np.arange(self.kernel_size)[:, None, None], self.dtype)

    def _compute_banded_kernel(self, folded_sizes: list[int]) -> Tensor:
        """Return the kernel with shape (*unfolded kernel sizes, maps × positions, positions)."""
        unfolded_rank = self.rank - len(folded_sizes)
        kernel = self.kernel[..., 0]
        for size in folded_sizes:  # Replace one kernel axis with an input and an output axis.
            diagonals = self._make_diagonals(size, size, self.kernel_size // 2)
            kernel = ops.tensordot(kernel, diagonals, axes=[[unfolded_rank], [0]])
        axes = list(range(len(kernel.shape)))
        leading_axes, folded_axes = axes[: unfolded_rank + 1], axes[unfolded_rank + 1 :]
        kernel = ops.transpose(kernel, leading_axes + folded_axes[::2] + folded_axes[1::2])
        window = [self.kernel_size] * unfolded_rank
        return ops.reshape(kernel, (*window, -1, math.prod(folded_sizes)))

    def compute_output_shape(self, maps_shape: list[Shape]) -> Shape:
        return maps_shape[0]


def _get_foldable_sizes(spatial_shape: Shape) -> list[int]:
    sizes: list[int] = []
    for size in reversed(tuple(spatial_shape)):
        if not isinstance(size, int) or size * math.prod(sizes) > MAX_FOLDED_POSITIONS:
            break
        sizes.insert(0, size)
    return sizes
