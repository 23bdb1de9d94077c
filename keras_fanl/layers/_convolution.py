"""Channels-last convolutions with "same" padding that avoid the slow kernels of CPU backends."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_fanl.backend import has_gpu, is_torch_compiling
from keras_fanl.types import Tensor

INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # These give the smallest rounding errors.
MAX_WINOGRAD_SIZE = len(INTERPOLATION_POINTS) - 1


def apply_convolution(
    x: Tensor, kernel: Tensor, strides: Sequence[int], training: bool | None
) -> Tensor:
    """Compute `ops.conv(x, kernel, strides, "same")`, for (B, *spatial, C) with 1 to 3 axes.

    Training takes shortcuts that make the gradient cheap. Inference, and therefore an exported
    model, keeps the standard operation, which runtimes fuse and quantize.
    """
    sizes = x.shape[1:-1]
    is_static = all(isinstance(size, int) for size in sizes)
    if training and is_static and _suits_winograd(x, kernel, strides):
        return _convolve_winograd(x, kernel)
    if len(sizes) == 3 and is_static:
        return _convolve_slices(x, kernel, strides, training)
    if training and is_static and len(sizes) == 2 and strides[0] == 1:
        # oneDNN on AVX2 computes the kernel's gradient 50 times more slowly if the map's height is
        # less than the kernel's. Rows of zeros are equivalent to the padding.
        missing_rows = kernel.shape[0] - sizes[0]
        if missing_rows > 0:
            x = ops.pad(x, [(0, 0), (0, missing_rows), (0, 0), (0, 0)])
            return ops.conv(x, kernel, strides, "same", "channels_last")[:, : sizes[0]]
    return ops.conv(x, kernel, strides, "same", "channels_last")


def _suits_winograd(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> bool:
    """Return whether the map is one tile, and the precision can absorb the cancellation."""
    if is_torch_compiling():  # It cannot trace Keras's conversion of the NumPy transforms.
        return False
    is_one_tile = max(x.shape[1:-1]) <= MAX_WINOGRAD_SIZE and max(strides) == 1
    is_exact = ops.dtype(x) == "float32" and not has_gpu()  # A GPU multiplies in TF32.
    return is_one_tile and is_exact and all(size == 3 for size in kernel.shape[:-2])


def _convolve_winograd(x: Tensor, kernel: Tensor) -> Tensor:
    """Convolve a whole map as one Toom–Cook tile: 25 products for 3×3 positions, instead of 81."""
    *sizes, channel_count = x.shape[1:]
    position_count, filter_count = math.prod(sizes), kernel.shape[-1]
    input_transform, kernel_transform, output_transform = _compute_transforms(tuple(sizes))
    point_count = len(input_transform)

    x = ops.transpose(ops.reshape(x, (-1, position_count, channel_count)), (1, 0, 2))
    x = ops.matmul(input_transform, ops.reshape(x, (position_count, -1)))
    kernel = ops.matmul(kernel_transform, ops.reshape(kernel, (-1, channel_count * filter_count)))
    y = ops.matmul(
        ops.reshape(x, (point_count, -1, channel_count)),
        ops.reshape(kernel, (point_count, channel_count, filter_count)),
    )
    y = ops.matmul(output_transform, ops.reshape(y, (point_count, -1)))
    y = ops.transpose(ops.reshape(y, (position_count, -1, filter_count)), (1, 0, 2))
    return ops.reshape(y, (-1, *sizes, filter_count))


def _compute_transforms(sizes: tuple[int, ...]) -> list[np.ndarray]:
    """Return the matrices that evaluate the input and the kernel, and interpolate their product."""
    factors = zip(*map(_compute_axis_transforms, sizes), strict=True)
    return [functools.reduce(np.kron, matrices).astype("float32") for matrices in factors]


def _compute_axis_transforms(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    points = np.array(INTERPOLATION_POINTS[: size + 1], "float64")

    def make_vandermonde(term_count: int) -> np.ndarray:  # The last row is the point at infinity.
        return np.vstack([points[:, None] ** np.arange(term_count), np.eye(term_count)[-1:]])

    interpolation = np.linalg.inv(make_vandermonde(size + 2))
    return make_vandermonde(size), np.fliplr(make_vandermonde(3)), interpolation[1:-1]


def _convolve_slices(
    x: Tensor, kernel: Tensor, strides: Sequence[int], training: bool | None
) -> Tensor:
    """Compute a 3D convolution as a 2D one, with each slice's neighbours as extra channels."""
    # Without AVX-512, the gradient of oneDNN's 3D convolution is 100 times slower than this.
    depth, stride, kernel_depth = x.shape[1], strides[0], kernel.shape[0]
    span = (math.ceil(depth / stride) - 1) * stride + 1
    padding = span + kernel_depth - 1 - depth
    x = ops.pad(x, [(0, 0), (padding // 2, padding - padding // 2), (0, 0), (0, 0), (0, 0)])
    slices = [x[:, offset : offset + span : stride] for offset in range(kernel_depth)]
    x = ops.concatenate(slices, axis=-1)
    kernel = ops.concatenate(ops.unstack(kernel, kernel_depth), axis=2)
    y = apply_convolution(ops.reshape(x, (-1, *x.shape[2:])), kernel, strides[1:], training)
    return ops.reshape(y, (-1, x.shape[1], *y.shape[1:]))
