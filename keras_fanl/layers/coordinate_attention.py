"""Coordinate attention."""

from typing import Any

import keras
from keras import ops

from keras_fanl.layers._base import BottleneckAttention
from keras_fanl.layers._masking import compute_masked_mean
from keras_fanl.layers._ops import get_spatial_axes
from keras_fanl.layers._sublayers import make_batch_norm
from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class CoordinateAttention(BottleneckAttention):
    """Applies coordinate attention (Hou et al., 2021): y = x·gate_h·gate_w.

    Each spatial axis has a gate per position and channel, computed from the mean over the other
    spatial axes. The paper defines the layer for images; sequences get one gate and volumes three.

    Args:
        reduction_ratio: The shared projection has max(8, C / `reduction_ratio`) units.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Call arguments:
        inputs: A tensor of shape (B, *spatial, C) or (B, C, *spatial), with 1 to 3 spatial axes.
        mask: A boolean tensor of shape (B, *spatial), as in `FANL`.
    """

    def __init__(
        self, reduction_ratio: int = 32, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(reduction_ratio, data_format=data_format, **kwargs)

    def build(self, inputs_shape: Shape) -> None:
        rank, channel_count = self._set_input_spec(inputs_shape)
        hidden_units = max(8, self._count_hidden_units(channel_count))
        self.squeeze = self._build_dense("squeeze", channel_count, hidden_units)
        self.norm = make_batch_norm("norm", **self._sublayer_options)
        self.norm.build((None, None, hidden_units))
        self.gates = [
            self._build_dense(f"gate{index}", hidden_units, channel_count, "sigmoid")
            for index in range(rank)
        ]

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x, mask = self._convert_input(inputs, mask)
        axes = get_spatial_axes(x)
        other_axes = [tuple(other for other in axes if other != axis) for axis in axes]
        profiles = ops.concatenate(
            [compute_masked_mean(x, others, mask) if others else x for others in other_axes], axis=1
        )
        if mask is not None:
            masks = [ops.any(mask, others) if others else mask for others in other_axes]
            mask = ops.concatenate(masks, axis=1)[..., 0]
        # The statistics of an empty batch are NaN.
        training = training and x.shape[0] != 0
        hidden = ops.hard_silu(self.norm(self.squeeze(profiles), training=training, mask=mask))
        start = 0
        for axis, gate in zip(axes, self.gates, strict=True):
            size = ops.shape(x)[axis]
            gate_shape = (-1, *(size if other == axis else 1 for other in axes), x.shape[-1])
            x = x * ops.reshape(gate(hidden[:, start : start + size]), gate_shape)
            start = start + size
        return self._convert_output(x)
