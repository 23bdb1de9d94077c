"""FANL-CNN's convolution block."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fanl.backend import all_reduce, wrap_gradient
from keras_fanl.layers._convolution import apply_convolution
from keras_fanl.layers._ops import get_spatial_axes, round_up_to_odd
from keras_fanl.layers._sublayers import EPSILON, MOMENTUM, make_uniform_initializer
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.errors import check_integer


@keras.saving.register_keras_serializable("keras_fanl")
class ConvBlock(keras.Layer):
    """Applies a fused Conv 3×3 → BatchNorm → ReLU → max pooling to a channels-last tensor.

    The result equals that of the four stock layers. In training, only the pooled feature map is
    normalised; in inference, BatchNorm is folded into the kernel. Under a TensorFlow strategy, the
    batch statistics are those of all replicas together.

    Args:
        filters: The number of output channels.
        strides: The convolution's stride along each spatial axis.
        pool_size: The pooling window along each spatial axis; 1 for none.
    """

    def __init__(
        self, filters: int, strides: Sequence[int], pool_size: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_integer("filters", filters)
        self.filters, self.strides, self.pool_size = filters, tuple(strides), tuple(pool_size)

    def build(self, inputs_shape: Shape) -> None:
        # A stride above 2 needs a wider kernel, or the convolution would skip pixels.
        window = [round_up_to_odd(stride + 1) for stride in self.strides]
        fan_in = math.prod(window) * inputs_shape[-1]

        kernel_shape = (*window, inputs_shape[-1], self.filters)
        add_weight = functools.partial(self.add_weight, autocast=False)
        add_vector = functools.partial(add_weight, (self.filters,))
        self.kernel = add_weight(kernel_shape, make_uniform_initializer(fan_in), name="kernel")
        self.bias = add_vector(make_uniform_initializer(fan_in), name="bias")
        self.gamma = add_vector("ones", name="gamma")
        self.beta = add_vector("zeros", name="beta")
        self.moving_mean = add_vector("zeros", trainable=False, name="moving_mean")
        self.moving_variance = add_vector("ones", trainable=False, name="moving_variance")

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (training and self.trainable):
            scale = self.gamma * ops.rsqrt(self.moving_variance + EPSILON)
            shift = ops.cast(self.beta + (self.bias - self.moving_mean) * scale, inputs.dtype)
            return self._apply_pooling(
                ops.relu(self._apply_convolution(inputs, self.kernel * scale) + shift)
            )

        # Max pooling commutes with a positive scale, so the sign of γ is applied to the kernel.
        sign = ops.where(self.gamma < 0, -1.0, 1.0)
        y = self._apply_convolution(inputs, self.kernel * sign, training=True)
        mean, mean_square = ops.unstack(all_reduce("mean", _compute_raw_moments(y)), 2)
        variance = ops.relu(mean_square - ops.square(mean))
        biased_mean = mean * sign + self.bias
        for moving, value in (self.moving_mean, biased_mean), (self.moving_variance, variance):
            moving.assign(MOMENTUM * moving + (1 - MOMENTUM) * ops.stop_gradient(value))
        scale = self.gamma * ops.rsqrt(variance + EPSILON)
        shift = self.beta + (self.bias - biased_mean) * scale
        pooled = ops.cast(self._apply_pooling(y), "float32")
        return ops.cast(ops.relu(pooled * (scale * sign) + shift), self.compute_dtype)

    def _apply_convolution(self, x: Tensor, kernel: Tensor, training: bool = False) -> Tensor:
        return apply_convolution(x, ops.cast(kernel, x.dtype), self.strides, training)

    def _apply_pooling(self, x: Tensor) -> Tensor:
        if max(self.pool_size) == 1:
            return x
        return ops.max_pool(x, self.pool_size, self.pool_size, "valid", "channels_last")

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        axes = zip(inputs_shape[1:-1], self.strides, self.pool_size, strict=True)
        spatial_shape = [
            None if size is None else math.ceil(size / stride) // pool_size
            for size, stride, pool_size in axes
        ]
        return (inputs_shape[0], *spatial_shape, self.filters)

    def get_config(self) -> dict[str, Any]:
        config = {"filters": self.filters, "strides": self.strides, "pool_size": self.pool_size}
        return {**super().get_config(), **config}


@ops.custom_gradient
def _compute_raw_moments(y: Tensor) -> tuple[Tensor, Any]:
    """Return each channel's mean and mean square, (2, C), with a two-pass gradient."""
    axes = (0, *get_spatial_axes(y))
    x = ops.cast(y, "float32")

    @wrap_gradient
    def compute_gradient(upstream: Tensor) -> Tensor:
        upstream = upstream / ops.cast(ops.size(y) // y.shape[-1], "float32")
        return ops.cast(x * (2 * upstream[1]) + upstream[0], y.dtype)

    return ops.stack([ops.mean(x, axes), ops.mean(ops.square(x), axes)]), compute_gradient
