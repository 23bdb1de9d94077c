"""The channel, spatial and guide gates that `FANL` and `PlainGates` have in common."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_fanl.layers._base import BottleneckAttention
from keras_fanl.layers._masking import compute_masked_max, compute_masked_mean, resize_masked_map
from keras_fanl.layers._ops import (
    expand_channel_gate,
    get_spatial_axes,
    reduce_max,
    reduce_mean,
    resize_map,
)
from keras_fanl.layers._sublayers import Dropout, draw_dropout_seed
from keras_fanl.layers.recording import get_active_recording
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.errors import InputError

# A function, so that the details are computed only when a caller requests them.
type DetailsFunction = Callable[[], dict[str, Tensor]]


class GuidedAttention(BottleneckAttention, ABC):
    """Abstract base class that computes y = x·(1 + channel·spatial·guide).

    A subclass defines W, the input of the channel gate. Equation numbers are the paper's.
    """

    def __init__(
        self,
        reduction_ratio: int,
        spatial_gate: bool,
        guidance: bool,
        residual: bool,
        data_format: str | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction_ratio, data_format=data_format, **kwargs)
        self.spatial_gate = spatial_gate
        self.guidance = guidance
        self.residual = residual

    @abstractmethod
    def _compute_channel_scores(
        self, mean: Tensor, maximum: Tensor, training: bool | None
    ) -> tuple[Tensor, DetailsFunction]:
        """Return W from the two descriptors, all of shape (B, C), and the subclass's details."""

    def _build_score_weights(self, channel_count: int) -> None:
        """Create the weights that `_compute_channel_scores` uses, if any."""

    def _get_score_detail_shapes(
        self, batch_size: int | None, channel_count: int
    ) -> dict[str, Shape]:
        return {}

    def build(self, inputs_shape: Shape, guide_shape: Shape | None = None) -> None:
        rank, channel_count = self._set_input_spec(inputs_shape)
        hidden_units = self._count_hidden_units(channel_count)
        self.guided = self.guidance and guide_shape is not None
        self._build_score_weights(channel_count)
        self.channel_hidden = self._build_dense(
            "channel_hidden", channel_count, hidden_units, "relu"
        )
        self.channel_output = self._build_dense(
            "channel_output", hidden_units, channel_count, "sigmoid"
        )
        self.dropout = Dropout(
            0.1, seed=draw_dropout_seed(), name="dropout", **self._sublayer_options
        )
        if self.spatial_gate:
            self.spatial_conv = self._build_map_gate("spatial_conv", rank, 2, kernel_size=7)
        if self.guided:
            self.guide_conv = self._build_map_gate("guide_conv", rank, 1, kernel_size=3)

    def call(
        self,
        inputs: Tensor,
        guide: Tensor | None = None,
        return_details: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        guide_mask: Tensor | None = None,
    ) -> Any:
        self._check_guide(inputs, guide)
        # Keras passes the mask of `inputs` as `inputs_mask` if there is a guide, else as `mask`.
        x, mask = self._convert_input(inputs, inputs_mask if mask is None else mask)
        axes = get_spatial_axes(x)
        scores, compute_score_details = self._compute_channel_scores(
            compute_masked_mean(x, axes, mask),
            compute_masked_max(x, axes, mask, training),
            training,
        )
        hidden = self.dropout(self.channel_hidden(scores), training=training)
        channel_gate = self.channel_output(hidden)
        y = x * expand_channel_gate(channel_gate, x)  # Eq. 15, 16

        map_gates = {}
        if self.spatial_gate:  # Eq. 17, 18
            maps = [reduce_mean(y, -1), reduce_max(y, -1, training)]
            map_gates["spatial_attention"] = self.spatial_conv(maps)
        if self.guided:  # Eq. 19–21, 23, 25
            guide_map = self._compute_guide_map(guide, guide_mask, x, mask)
            map_gates["guide_attention"] = self.guide_conv([guide_map])
        if map_gates:
            y = y * ops.expand_dims(functools.reduce(operator.mul, map_gates.values()), -1)
        outputs = self._convert_output(y + x if self.residual else y)  # Eq. 22

        recording = get_active_recording()
        if not return_details and recording is None:
            return outputs
        details = {
            **compute_score_details(),
            "channel_attention": channel_gate,
            **{name: ops.expand_dims(gate, self.channel_axis) for name, gate in map_gates.items()},
        }
        if recording is not None:
            recording.append((self, details))
        return (outputs, details) if return_details else outputs

    def _compute_guide_map(
        self, guide: Tensor, guide_mask: Tensor | None, x: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Return the guide's mean over its channels, resized to the spatial shape of `x`."""
        guide, guide_mask = self._convert_input(ops.stop_gradient(guide), guide_mask)
        guide_map = reduce_mean(guide, -1)
        if mask is not None and guide_mask is not None:
            guide_map = resize_masked_map(guide_map, guide_mask, mask)
        elif self.gate_dtype == "float64":  # `resize_map` has float32 precision on TensorFlow.
            full_masks = (ops.ones_like(tensor[..., :1], "bool") for tensor in (guide, x))
            guide_map = resize_masked_map(guide_map, *full_masks)
        else:
            guide_map = resize_map(guide_map, x)
        return guide_map if mask is None else ops.where(mask[..., 0], guide_map, 0)

    def _check_guide(self, inputs: Tensor, guide: Tensor | None) -> None:
        if self.guidance and self.guided != (guide is not None):
            raise InputError(
                f"Layer '{self.name}' was built {'with' if self.guided else 'without'} a `guide`, "
                "which must be passed in every call or in none. "
                f"Received: guide={None if guide is None else f'<shape {tuple(guide.shape)}>'}"
            )
        if guide is None or not self.guided:
            return
        batch_sizes = inputs.shape[0], guide.shape[0]
        is_same_batch = None in batch_sizes or batch_sizes[0] == batch_sizes[1]
        if len(guide.shape) != len(inputs.shape) or not is_same_batch:
            raise InputError(
                "`guide` must have the rank and the batch size of `inputs`. Received: "
                f"inputs.shape={tuple(inputs.shape)}, guide.shape={tuple(guide.shape)}"
            )

    def compute_output_spec(
        self,
        inputs: Tensor,
        guide: Tensor | None = None,
        return_details: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        guide_mask: Tensor | None = None,
    ) -> Any:
        self._check_guide(inputs, guide)
        outputs = keras.KerasTensor(inputs.shape, self.compute_dtype)
        if not return_details:
            return outputs
        batch_size, channel_count = inputs.shape[0], inputs.shape[self.channel_axis]
        map_shape = list(inputs.shape)
        map_shape[self.channel_axis] = 1
        shapes = self._get_score_detail_shapes(batch_size, channel_count)
        shapes["channel_attention"] = (batch_size, channel_count)
        if self.spatial_gate:
            shapes["spatial_attention"] = map_shape
        if self.guided:
            shapes["guide_attention"] = map_shape
        details = {
            name: keras.KerasTensor(shape, self.gate_dtype) for name, shape in shapes.items()
        }
        return outputs, details

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "spatial_gate": self.spatial_gate,
            "guidance": self.guidance,
            "residual": self.residual,
        }
