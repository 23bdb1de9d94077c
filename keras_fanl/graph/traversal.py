"""Iterate over the layers and operations of a model."""

from collections.abc import Iterator
from typing import Any

import keras


def is_graph(operation: Any) -> bool:
    """Return whether `operation` is a Functional model or a built Sequential model."""
    return isinstance(operation, keras.Model) and hasattr(operation, "inputs")


def is_atomic_model(operation: Any) -> bool:
    """Return whether `operation` is a registered model class that must be saved as a whole.

    The layers of a KerasHub backbone, for instance, cannot be rebuilt from their own configs.
    """
    return is_graph(operation) and ">" in keras.saving.get_registered_name(type(operation))


def to_functional(model: keras.Model) -> keras.Model:
    """Return a Sequential `model` as a Functional model with the same layers, others as is."""
    if isinstance(model, keras.Sequential):
        return keras.Model(model.inputs[0], model.outputs[0], name=model.name)
    return model


def iter_operations(parent: Any, sublayers: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield `(path, operation)` for everything in `parent`, depth first, except input layers.

    Args:
        parent: A model or a layer. Nested models are entered, and give paths such as
            `backbone/conv1`.
        sublayers: Whether to enter layers that are not models, such as `FANL`.
    """
    if is_graph(parent) and not isinstance(parent, keras.Sequential):
        children = parent.operations
    elif isinstance(parent, keras.Model):
        children = parent.layers
    else:  # Keras has no public accessor for the sublayers of a layer.
        children = getattr(parent, "_layers", ()) if sublayers else ()
    for child in children:
        if not isinstance(child, keras.layers.InputLayer):
            yield child.name, child
            for path, operation in iter_operations(child, sublayers):
                yield f"{child.name}/{path}", operation


def find_layers(
    parent: keras.Layer, layer_type: Any, sublayers: bool = False
) -> dict[str, keras.Layer]:
    """Return the instances of `layer_type` in `parent`, keyed by path as in `iter_operations`."""
    operations = iter_operations(parent, sublayers)
    return {path: layer for path, layer in operations if isinstance(layer, layer_type)}
