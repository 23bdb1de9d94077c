"""Copy the state of a layer that its config does not contain."""

from collections import defaultdict

import keras

from keras_fanl.graph.cloning import assign_weights
from keras_fanl.graph.traversal import find_layers


def copy_layer_state(source: keras.Layer, destination: keras.Layer) -> None:
    """Copy the quantization, LoRA, trainability and weights of `source` and of its sublayers.

    Args:
        source: A built layer or model.
        destination: A built layer or model that was created from the config of `source`.
    """
    for original, clone in zip(_list_layers(source), _list_layers(destination), strict=True):
        mode = getattr(original, "quantization_mode", None)
        if mode and mode != clone.quantization_mode:
            clone.quantize(mode, config=getattr(original, "quantization_config", None))
        if getattr(original, "lora_enabled", False) and not clone.lora_enabled:
            clone.enable_lora(original.lora_rank, original.lora_alpha)
        if clone.trainable != original.trainable:
            clone.trainable = original.trainable
    variables = _match_variables(source.weights, destination.weights)
    assign_weights(destination, [variable.numpy() for variable in variables])
    for original, clone in zip(variables, destination.weights, strict=True):
        clone.trainable = original.trainable


def _list_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and its sublayers, each parent before its children."""
    return [layer, *find_layers(layer, keras.Layer, sublayers=True).values()]


def _match_variables(
    sources: list[keras.Variable], destinations: list[keras.Variable]
) -> list[keras.Variable]:
    """Return `sources` in the order of `destinations`: `quantize` reorders a layer's variables."""
    if sorted(v.name for v in sources) != sorted(v.name for v in destinations):
        return sources  # Unnamed variables are numbered per process, so match by position.
    by_name = defaultdict(list)
    for variable in sources:
        by_name[variable.name].append(variable)
    return [by_name[variable.name].pop(0) for variable in destinations]
