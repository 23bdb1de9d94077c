"""Efficient channel attention."""

import math
from typing import Any

import keras

from keras_fanl.layers._base import Attention
from keras_fanl.layers._masking import compute_masked_mean
from keras_fanl.layers._ops import (
    expand_channel_gate,
    get_spatial_axes,
    round_up_to_odd,
)
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.errors import InputError, check_integer


@keras.saving.register_keras_serializable("keras_fanl")
class ECA(Attention):
    """Applies efficient channel attention (Wang et al., 2020) to sequences, images or volumes.

    y = x·sigmoid(conv1d(mean x)), with the convolution along the channel axis.

    Args:
        kernel_size: An odd size, or `None` for ⌊(log2 C + 1) / 2⌋, plus 1 if that is even.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Call arguments:
        inputs: A tensor of shape (B, *spatial, C) or (B, C, *spatial), with 1 to 3 spatial axes.
        mask: A boolean tensor of shape (B, *spatial), as in `FANL`.
    """

    def __init__(
        self, kernel_size: int | None = None, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        if kernel_size is not None:
            check_integer("kernel_size", kernel_size)
            if kernel_size % 2 == 0:
                raise InputError(f"`kernel_size` must be odd. Received: kernel_size={kernel_size}")
        self.kernel_size = kernel_size

    def build(self, inputs_shape: Shape) -> None:
        _, channel_count = self._set_input_spec(inputs_shape)
        kernel_size = self.kernel_size or round_up_to_odd(int((math.log2(channel_count) + 1) / 2))
        self.conv = self._build_map_gate("conv", 1, 1, kernel_size, use_bias=False)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._convert_input(inputs, mask)
        gate = self.conv([compute_masked_mean(x, get_spatial_axes(x), mask)])
        return self._convert_output(x * expand_channel_gate(gate, x))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kernel_size": self.kernel_size}
