"""Squeeze-and-excitation."""

from typing import Any

import keras

from keras_fanl.layers._base import BottleneckAttention
from keras_fanl.layers._masking import compute_masked_mean
from keras_fanl.layers._ops import expand_channel_gate, get_spatial_axes
from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class SqueezeExcite(BottleneckAttention):
    """Applies squeeze-and-excitation (Hu et al., 2018) to sequences, images or volumes.

    y = x·sigmoid(MLP(mean x)). The MLP has no biases.

    Args:
        reduction_ratio: The MLP has C / `reduction_ratio` hidden units.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Call arguments:
        inputs: A tensor of shape (B, *spatial, C) or (B, C, *spatial), with 1 to 3 spatial axes.
        mask: A boolean tensor of shape (B, *spatial), as in `FANL`.
    """

    def __init__(
        self, reduction_ratio: int = 16, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(reduction_ratio, data_format=data_format, **kwargs)

    def build(self, inputs_shape: Shape) -> None:
        _, channel_count = self._set_input_spec(inputs_shape)
        hidden_units = self._count_hidden_units(channel_count)
        self.squeeze = self._build_dense(
            "squeeze", channel_count, hidden_units, "relu", use_bias=False
        )
        self.excite = self._build_dense(
            "excite", hidden_units, channel_count, "sigmoid", use_bias=False
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._convert_input(inputs, mask)
        gate = self.excite(self.squeeze(compute_masked_mean(x, get_spatial_axes(x), mask)))
        return self._convert_output(x * expand_channel_gate(gate, x))
