"""Expose the blocks and the patch grid of KerasHub's encoders, without importing KerasHub."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import KerasTensor

from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.graph.traversal import find_layers, is_graph, iter_operations
from keras_fanl_runtime.errors import InputError

# Each is a single layer in its backbone's graph, and its `call` accepts symbolic tensors.
# DeiT's encoder is missing because its blocks return `None`, which a graph cannot hold.
ENCODER_CLASS_NAMES = frozenset({"DINOV2Encoder", "DINOV3Encoder", "HGNetV2Encoder", "ViTEncoder"})
TRANSFORMER_STAGE_COUNT = 4

type GridShape = tuple[int, ...]


def is_hub_object(value: object) -> bool:
    """Return whether the class of `value` is defined in KerasHub or derives from such a class."""
    return any(base.__module__.startswith("keras_hub.") for base in type(value).__mro__)


def iter_insertion_points(parent: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(path, operation)` for each operation that attention can follow.

    These are the operations of `parent` and of its nested graphs, and the sublayers of KerasHub's
    encoders. Unlike generated layer names, the order is the same for each copy of a model.
    """
    if is_graph(parent) or _is_encoder(parent):
        for path, operation in iter_operations(parent, sublayers=not is_graph(parent)):
            if path == operation.name:  # A direct child
                yield path, operation
                for child_path, child in iter_insertion_points(operation):
                    yield f"{path}/{child_path}", child


def inline_encoders(graph: keras.Model) -> tuple[keras.Model, dict[int, Any]]:
    """Replace each KerasHub encoder in `graph` by calls of its sublayers.

    Returns:
        A model that shares the layers of `graph`, and the replaced transformer encoders. Each is
        keyed by the `id` of an `Identity` layer that has its name and marks its output tokens.
    """
    encoders = {}

    def call_sublayers(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_encoder(operation):
            return operation(*args, **kwargs)
        outputs = operation.call(*args, **kwargs)
        if keras.tree.flatten(outputs)[0].ndim != 3:  # A CNN encoder returns all of its stages.
            return outputs
        marker = keras.layers.Identity(name=operation.name, dtype=get_float_policy(operation))
        encoders[id(marker)] = operation
        if isinstance(outputs, tuple):
            return marker(outputs[0]), *outputs[1:]
        return marker(outputs)

    if not any(map(_is_encoder, graph.layers)):
        return graph, encoders
    return rewrite_graph(graph, call_sublayers), encoders


def get_float_policy(operation: Any) -> str | None:
    """Return the name of the dtype policy of `operation`, without its quantization."""
    if not isinstance(operation, keras.Layer):
        return None
    is_mixed = operation.compute_dtype != operation.variable_dtype
    return f"mixed_{operation.compute_dtype}" if is_mixed else operation.compute_dtype


@dataclass
class TokenTrace:
    """The operations of one graph whose first output ends in patch tokens.

    Attributes:
        grids: The shape of the patch grid, by the `id` of the operation.
        block_inputs: The operation that feeds each transformer block, in order.
        last_operations: The last operation at each grid shape.
    """

    grids: dict[int, GridShape] = field(default_factory=dict)
    block_inputs: list[Any] = field(default_factory=list)
    last_operations: dict[GridShape, Any] = field(default_factory=dict)


def trace_tokens(graph: keras.Model) -> TokenTrace:
    """Follow the patch tokens through `graph`, from each KerasHub patch embedding.

    Raises:
        InputError: If a patch embedding receives images of unknown size.
    """
    trace = TokenTrace()
    producers: dict[int, Any] = {}  # By the `id` of a token tensor

    def trace_call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        inputs, y = keras.tree.flatten((args, kwargs)), keras.tree.flatten(outputs)[0]
        if len(y.shape) != 3:
            return outputs
        x = next((x for x in inputs if id(x) in producers), None)
        if is_graph(operation):
            nested_grids = trace_tokens(inline_encoders(operation)[0]).last_operations
            grid = next(reversed(nested_grids), None)
        elif x is None:
            grid = _get_embedding_grid(operation, inputs[0], y)
        else:
            grid = _propagate_grid(trace.grids[id(producers[id(x)])], x, y)
            if is_hub_object(operation) and contains_self_attention(operation):
                trace.block_inputs.append(producers[id(x)])
        if grid is not None:
            producers[id(y)], trace.grids[id(operation)] = operation, grid
            trace.last_operations[grid] = operation
        return outputs

    if any(is_hub_object(operation) for _, operation in iter_operations(graph)):
        rewrite_graph(graph, trace_call)
    return trace


def find_transformer_stage_ends(graph: keras.Model) -> list[Any]:
    """Return the default insertion points in the vision transformers of `graph`, nested ones too.

    A hierarchical transformer has one at the end of each resolution. Any other has one before the
    last block of each quarter of its depth: attention after the final block would change only
    patch tokens, and so get no gradient from a head that reads the class token.
    """
    inlined, encoders = inline_encoders(graph)
    trace = trace_tokens(inlined)
    if len(trace.last_operations) > 1 and trace.block_inputs:
        ends = list(trace.last_operations.values())
    else:
        stages, depth = range(1, TRANSFORMER_STAGE_COUNT + 1), len(trace.block_inputs)
        numbers = {math.ceil(depth * stage / TRANSFORMER_STAGE_COUNT) for stage in stages}
        ends = [x for number, x in enumerate(trace.block_inputs, 1) if number in numbers]
    ends = [encoders.get(id(operation), operation) for operation in ends]
    for nested_graph in filter(is_graph, graph.layers):
        ends += find_transformer_stage_ends(nested_graph)
    return ends


def _is_encoder(operation: Any) -> bool:
    return type(operation).__name__ in ENCODER_CLASS_NAMES and is_hub_object(operation)


def contains_self_attention(layer: keras.Layer) -> bool:
    """Return whether a sublayer of `layer` is a transformer's attention, in Keras or KerasHub."""
    classes = {type(sublayer) for _, sublayer in iter_operations(layer, sublayers=True)}
    return any("Attention" in c.__name__ and "keras_fanl" not in c.__module__ for c in classes)


def _get_embedding_grid(operation: Any, images: Any, tokens: KerasTensor) -> GridShape | None:
    """Return the patch grid if `operation` is a KerasHub patch embedding."""
    convolutions = find_layers(operation, keras.layers.Conv2D, sublayers=True).values()
    if not is_hub_object(operation) or len(convolutions) != 1 or len(images.shape) != 4:
        return None
    (conv,) = convolutions
    sizes = images.shape[1:3] if conv.data_format == "channels_last" else images.shape[2:]
    if None in sizes:
        raise InputError(
            f"The patch grid of layer '{operation.name}' requires a static image size. "
            f"Received: image_shape={images.shape[1:]}"
        )
    ratios = [size / stride for size, stride in zip(sizes, conv.strides, strict=True)]
    padded_grid = tuple(map(math.ceil, ratios))  # Overlapping patches, with no class token
    if conv.kernel_size != conv.strides:
        return padded_grid if math.prod(padded_grid) == tokens.shape[1] else None
    return tuple(map(math.floor, ratios))


def _propagate_grid(grid: GridShape, x: KerasTensor, y: KerasTensor) -> GridShape | None:
    """Return the grid of tokens `y`, which an operation computed from tokens `x` with `grid`."""
    if y.shape[1] == x.shape[1]:
        return grid
    merged_grid = tuple(math.ceil(size / 2) for size in grid)  # Swin merges 2×2 patches.
    return merged_grid if math.prod(merged_grid) == y.shape[1] else None
