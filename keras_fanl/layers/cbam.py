"""The convolutional block attention module."""

from typing import Any

import keras
from keras import ops

from keras_fanl.layers._base import BottleneckAttention
from keras_fanl.layers._masking import compute_masked_max, compute_masked_mean
from keras_fanl.layers._ops import expand_channel_gate, get_spatial_axes, reduce_max, reduce_mean
from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class CBAM(BottleneckAttention):
    """Applies CBAM (Woo et al., 2018) to sequences, images or volumes.

    y = x·sigmoid(MLP(mean x) + MLP(max x)), then y·sigmoid(conv7([mean_c y, max_c y])). The layer
    has no biases and no batch normalisation.

    Args:
        reduction_ratio: The MLP has C / `reduction_ratio` hidden units.
        residual: Whether to add the input, as FANL does and CBAM's paper does not.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Call arguments:
        inputs: A tensor of shape (B, *spatial, C) or (B, C, *spatial), with 1 to 3 spatial axes.
        mask: A boolean tensor of shape (B, *spatial), as in `FANL`.
    """

    def __init__(
        self,
        reduction_ratio: int = 16,
        residual: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction_ratio, data_format=data_format, **kwargs)
        self.residual = residual

    def build(self, inputs_shape: Shape) -> None:
        rank, channel_count = self._set_input_spec(inputs_shape)
        hidden_units = self._count_hidden_units(channel_count)
        self.spatial_conv = self._build_map_gate(
            "spatial_conv", rank, 2, kernel_size=7, use_bias=False
        )
        self.squeeze = self._build_dense(
            "squeeze", channel_count, hidden_units, "relu", use_bias=False
        )
        self.excite = self._build_dense("excite", hidden_units, channel_count, use_bias=False)

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x, mask = self._convert_input(inputs, mask)
        axes = get_spatial_axes(x)
        mean, maximum = (
            compute_masked_mean(x, axes, mask),
            compute_masked_max(x, axes, mask, training),
        )
        hidden = self.squeeze(mean) + self.squeeze(maximum)
        y = x * expand_channel_gate(ops.sigmoid(self.excite(hidden)), x)
        spatial_gate = self.spatial_conv([reduce_mean(y, -1), reduce_max(y, -1, training)])
        y = y * ops.expand_dims(spatial_gate, -1)
        return self._convert_output(y + x if self.residual else y)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "residual": self.residual}
