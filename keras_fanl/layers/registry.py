"""The attention layers by name."""

from typing import NamedTuple

import keras

from keras_fanl.layers.cbam import CBAM
from keras_fanl.layers.coordinate_attention import CoordinateAttention
from keras_fanl.layers.eca import ECA
from keras_fanl.layers.fanl import FANL
from keras_fanl.layers.plain_gates import PlainGates
from keras_fanl.layers.squeeze_excite import SqueezeExcite


class AttentionSpec(NamedTuple):
    """A registry entry.

    Attributes:
        layer_class: The layer's class.
        accepts_guide: Whether the layer has `guidance` and `spatial_gate` arguments and a
            `guide` call argument.
        reduction_ratios: The ratio in each block of FANL-CNN, from the FANL paper's tables, or
            `None` to keep the layer's default.
    """

    layer_class: type[keras.Layer]
    accepts_guide: bool = False
    reduction_ratios: tuple[int, ...] | None = None


ATTENTION_LAYERS = {
    "fanl": AttentionSpec(FANL, True, (4, 4, 8, 8, 16)),
    "se": AttentionSpec(SqueezeExcite, False, (4, 8, 16, 16, 32)),
    "cbam": AttentionSpec(CBAM, False, (4, 8, 16, 16, 32)),
    "eca": AttentionSpec(ECA),
    "ca": AttentionSpec(CoordinateAttention),
    "plain": AttentionSpec(PlainGates, True, (4, 4, 8, 8, 16)),
}
