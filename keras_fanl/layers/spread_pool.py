"""Pooling that keeps what the spatial mean loses."""

import keras
from keras import ops

from keras_fanl.layers._ops import expand_channel_gate, get_spatial_axes, reduce_max, reduce_mean
from keras_fanl.types import Shape, Tensor

EPSILON = 1e-6  # The gradient of the square root is infinite at zero variance.


@keras.saving.register_keras_serializable("keras_fanl")
class SpreadPool(keras.Layer):
    """Returns each channel's standard deviation and maximum over space, as two (B, C) tensors.

    The deviation describes texture, and the maximum a finding that covers few positions. The input
    is channels-last.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> list[Tensor]:
        axes = get_spatial_axes(inputs)
        centered = inputs - expand_channel_gate(reduce_mean(inputs, axes), inputs)
        deviation = ops.sqrt(reduce_mean(ops.square(centered), axes) + EPSILON)
        return [deviation, reduce_max(inputs, axes, training)]

    def compute_output_shape(self, inputs_shape: Shape) -> list[Shape]:
        return [(inputs_shape[0], inputs_shape[-1])] * 2
