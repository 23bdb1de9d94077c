"""Create the attention layers that are inserted into an existing model."""

from typing import Any

import keras
from keras import KerasTensor

from keras_fanl.graph.cloning import assign_weights
from keras_fanl.graph.hub_encoders import get_float_policy, iter_insertion_points
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers.registry import ATTENTION_LAYERS


class AttentionFactory:
    """Creates attention layers with unique names, and with defaults that suit their input."""

    def __init__(self, model: keras.Model, attention: str, arguments: dict[str, Any]) -> None:
        self.attention, self.arguments = attention, dict(arguments)
        self.data_format = (
            self.arguments.pop("data_format", None)
            or getattr(model, "data_format", None)
            or keras.config.image_data_format()
        )
        self.channel_axis = -1 if self.data_format == "channels_last" else 1
        self.used_names = {operation.name for _, operation in iter_insertion_points(model)}
        self.layers: list[keras.Layer] = []

    def make_layer(self, operation: Any, x: KerasTensor, is_patch_grid: bool) -> keras.Layer:
        """Return an unbuilt layer for the feature map `x`, which `operation` returned."""
        spec = ATTENTION_LAYERS[self.attention]
        defaults: dict[str, Any] = {
            "data_format": "channels_last" if is_patch_grid else self.data_format,
            "dtype": get_float_policy(operation),
        }
        if spec.reduction_ratios:
            channel_count = x.shape[-1 if is_patch_grid else self.channel_axis]
            defaults["reduction_ratio"] = min(max(channel_count // 16, 1), 16)
        if self.attention == "fanl":
            defaults["normalize"] = True
        name = self._reserve_name(f"{operation.name}_{self.attention}")
        self.layers.append(spec.layer_class(name=name, **(defaults | self.arguments)))
        return self.layers[-1]

    def initialize_layers(self) -> None:
        """Initialize the layers that have been created, once they are built."""
        for layer in self.layers:
            _pair_relu_units(layer)

    def _reserve_name(self, name: str) -> str:
        while name in self.used_names:
            name += "_"
        self.used_names.add(name)
        return name


def _pair_relu_units(layer: keras.Layer) -> None:
    """Initialize ReLU units in opposite pairs, so that one of each is active for any input."""
    for dense in find_layers(layer, keras.layers.Dense, sublayers=True).values():
        if dense.activation is keras.activations.relu:
            weights, pair_count = dense.get_weights(), dense.units // 2
            for weight in weights:
                weight[..., pair_count : 2 * pair_count] = -weight[..., :pair_count]
            assign_weights(dense, weights)
