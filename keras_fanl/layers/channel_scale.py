"""A learned scale for each channel."""

import keras

from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class ChannelScale(keras.Layer):
    """Multiplies each channel of a channels-last tensor by a weight: ConvNeXt's layer scale."""

    def build(self, inputs_shape: Shape) -> None:
        self.scale = self.add_weight((inputs_shape[-1],), "ones", name="scale")

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.scale

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape
