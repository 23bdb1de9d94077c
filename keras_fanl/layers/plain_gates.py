"""The ablation of FANL without fuzzy sets."""

from typing import Any

import keras

from keras_fanl.layers._guided import DetailsFunction, GuidedAttention
from keras_fanl.types import Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class PlainGates(GuidedAttention):
    """Applies FANL's three gates with W = (mean x + max x) / 2 as the channel gate's input.

    This is the control that shows whether a gain comes from the fuzzy sets. The call arguments
    are those of `FANL`, and the details are its three `*_attention` tensors.

    Args:
        reduction_ratio: The channel gate has C / `reduction_ratio` hidden units.
        spatial_gate: Whether to apply the 7×7 spatial gate.
        guidance: Whether to apply the guide gate. If `False`, `guide` is ignored.
        residual: Whether to add the input to the gated feature map.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.
    """

    def __init__(
        self,
        reduction_ratio: int = 4,
        spatial_gate: bool = True,
        guidance: bool = True,
        residual: bool = True,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction_ratio, spatial_gate, guidance, residual, data_format, **kwargs)

    def _compute_channel_scores(
        self, mean: Tensor, maximum: Tensor, training: bool | None
    ) -> tuple[Tensor, DetailsFunction]:
        return (mean + maximum) * 0.5, lambda: {}
