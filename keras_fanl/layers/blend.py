"""Interpolation between the input and the output of an inserted layer."""

from typing import Any

import keras

from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class Blend(keras.Layer):
    """Maps `[x, y]` to x + c·(y − x), with a trainable coefficient c for each channel.

    c starts at 0, so the layer initially returns x exactly. The output has the mask of x.

    Args:
        axis: The channel axis.
    """

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def build(self, inputs_shape: list[Shape]) -> None:
        shape = inputs_shape[0]
        trailing_rank = len(shape) - 1 - self.axis % len(shape)
        self.coefficient = self.add_weight(
            (shape[self.axis], *[1] * trailing_rank), "zeros", name="coefficient"
        )

    def call(self, inputs: list[Tensor]) -> Tensor:
        x, y = inputs
        return x + self.coefficient * (y - x)

    def compute_mask(self, inputs: list[Tensor], previous_mask: Any) -> Tensor | None:
        return None if previous_mask is None else previous_mask[0]

    def compute_output_shape(self, inputs_shape: list[Shape]) -> Shape:
        return inputs_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}
