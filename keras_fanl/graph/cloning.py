"""Copy models together with their weights."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fanl.graph.traversal import find_layers, is_atomic_model, is_graph


def assign_weights(layer: keras.Layer, weights: Sequence[np.ndarray]) -> None:
    """Set the weights of a layer or a model, and refresh the state that is derived from them.

    `set_weights` alone leaves the cached statistics of `keras.layers.Normalization` stale.
    """
    layer.set_weights(weights)
    for candidate in layer, *find_layers(layer, keras.Layer, sublayers=True).values():
        if isinstance(candidate, keras.layers.Normalization):
            candidate.finalize_state()


def clone_layer(layer: Any, **config_overrides: Any) -> Any:
    """Return an unbuilt copy of `layer`, with `config_overrides` applied to its config.

    A `Lambda` layer is returned as is: it has no weights, and rebuilding it would deserialize code.
    """
    if isinstance(layer, keras.layers.Lambda):
        return layer
    return type(layer).from_config(layer.get_config() | config_overrides)


def clone_with_weights(
    model: keras.Model, clone_function: Callable[[Any], Any] = clone_layer
) -> keras.Model:
    """Return an independent copy of a Functional or Sequential `model`, nested models included.

    Args:
        model: The model to copy.
        clone_function: Returns the unbuilt copy of one layer.
    """
    clones: dict[int, Any] = {}  # A layer that several nested models share is cloned once.

    def clone_operation(operation: Any) -> Any:
        if id(operation) not in clones:
            if is_graph(operation) and not is_atomic_model(operation):
                clone = keras.models.clone_model(operation, clone_function=clone_operation)
            else:
                clone = clone_function(operation)
            clones[id(operation)] = clone
        return clones[id(operation)]

    clone = clone_operation(model)
    assign_weights(clone, model.get_weights())
    return clone
