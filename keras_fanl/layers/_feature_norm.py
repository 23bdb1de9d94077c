"""Batch normalisation of one feature vector per sample."""

from typing import Any

import keras
from keras import ops

from keras_fanl.backend import all_reduce
from keras_fanl.layers._sublayers import EPSILON, MOMENTUM
from keras_fanl.types import Tensor

MIN_BATCH_SIZE = 4


class FeatureNorm(keras.layers.BatchNormalization):
    """Standardises each feature of a (B, features) tensor, with no learned scale or offset.

    Each sample contributes one value per feature, so the stock layer maps a batch of one to 0 and
    a batch of two to ±1. Here, batches of fewer than `MIN_BATCH_SIZE` samples are normalised by
    the moving statistics, and update `moving_variance` with their squared distance from
    `moving_mean`. Under a TensorFlow strategy, a batch is that of all replicas together.

    Args:
        initial_mean: The initial value of `moving_mean`.
        initial_variance: The initial value of `moving_variance`.
    """

    def __init__(
        self, initial_mean: float = 0.0, initial_variance: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(
            momentum=MOMENTUM,
            epsilon=EPSILON,
            center=False,
            scale=False,
            moving_mean_initializer=keras.initializers.Constant(initial_mean),
            moving_variance_initializer=keras.initializers.Constant(initial_variance),
            **kwargs,
        )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        # Copies: on torch, the assignments below would modify tensors that the gradient needs.
        moving_mean, moving_variance = ops.copy(self.moving_mean), ops.copy(self.moving_variance)
        if not (training and self.trainable):
            return (inputs - moving_mean) * ops.rsqrt(moving_variance + self.epsilon)

        batch_size = all_reduce("sum", ops.cast(ops.shape(inputs)[0], self.compute_dtype))
        divisor = ops.maximum(batch_size, 1)
        is_small = batch_size < MIN_BATCH_SIZE
        mean = all_reduce("sum", ops.sum(inputs, 0)) / divisor
        centered = inputs - ops.where(is_small, moving_mean, mean)
        variance = all_reduce("sum", ops.sum(ops.square(centered), 0)) / divisor

        rate = (1 - self.momentum) * ops.minimum(batch_size, 1)  # 0 for an empty batch
        self.moving_mean.assign(moving_mean + rate * (ops.stop_gradient(mean) - moving_mean))
        moving_variance = moving_variance + rate * (ops.stop_gradient(variance) - moving_variance)
        self.moving_variance.assign(moving_variance)
        return centered * ops.rsqrt(ops.where(is_small, moving_variance, variance) + self.epsilon)
