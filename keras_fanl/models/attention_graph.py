"""Rewrite the graph of a model so that attention layers follow selected operations."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import KerasTensor

from keras_fanl.graph.hub_encoders import GridShape, inline_encoders, trace_tokens
from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.layers import Blend
from keras_fanl.layers._guided import GuidedAttention
from keras_fanl.layers.patch_grid import GridToTokens, TokensToGrid
from keras_fanl_runtime.errors import InputError

# Called as `make_layer(operation, feature_map, is_patch_grid)`. Returns an unbuilt attention layer.
type LayerFactory = Callable[[Any, KerasTensor, bool], keras.Layer]


def splice_attention(
    graph: keras.Model,
    targets: Iterable[Any],
    make_layer: LayerFactory,
    replace_operation: Callable[[Any], Any],
    stage_ends: Iterable[Any] = (),
) -> keras.Model:
    """Return a Functional model in which blended attention follows each of `targets`.

    Args:
        graph: A Functional or built Sequential model. Nested models are not entered.
        targets: Operations of `graph`, or sublayers of its KerasHub encoders.
        make_layer: Creates each attention layer. A layer that accepts a guide receives the
            previous attention output of the same rank.
        replace_operation: Returns the operation to call instead of one in `graph`.
        stage_ends: Operations like `targets`. If there are any, the model returns a list of their
            outputs after attention, followed by the output of `graph` unless that is the last.

    Raises:
        InputError: If a target does not return a single feature map.
    """
    target_ids = {id(operation) for operation in targets}
    stage_end_ids, stages = {id(operation) for operation in stage_ends}, []
    graph, encoders = inline_encoders(graph)
    grids = trace_tokens(graph).grids
    guides: dict[int, KerasTensor] = {}

    def apply_attention(layer: keras.Layer, x: KerasTensor) -> KerasTensor:
        rank = len(x.shape)
        y = layer(x, guide=guides.get(rank)) if isinstance(layer, GuidedAttention) else layer(x)
        blend = Blend(layer.channel_axis, name=f"{layer.name}_blend", dtype=layer.dtype_policy)
        guides[rank] = blend([x, y])
        return guides[rank]

    def apply_patch_attention(operation: Any, tokens: KerasTensor, grid: GridShape) -> KerasTensor:
        patches = keras.KerasTensor((tokens.shape[0], *grid, tokens.shape[-1]))
        layer = make_layer(operation, patches, True)
        to_grid = TokensToGrid(grid, name=f"{layer.name}_grid", dtype=layer.dtype_policy)
        to_tokens = GridToTokens(name=f"{layer.name}_tokens", dtype=layer.dtype_policy)
        return to_tokens([tokens, apply_attention(layer, to_grid(tokens))])

    def call_with_attention(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = replace_operation(operation)(*args, **kwargs)
        if id(encoders.get(id(operation), operation)) not in target_ids:
            return outputs
        if grid := grids.get(id(operation)):
            if isinstance(outputs, tuple):  # DeiT's encoder also returns optional outputs.
                return apply_patch_attention(operation, outputs[0], grid), *outputs[1:]
            return apply_patch_attention(operation, outputs, grid)
        if not isinstance(outputs, KerasTensor) or not 3 <= len(outputs.shape) <= 5:
            raise InputError(
                "`after` must select layers that return a single feature map of rank 3 to 5. "
                f"Received: layer '{operation.name}' with output {outputs}"
            )
        return apply_attention(make_layer(operation, outputs, False), outputs)

    def call_operation(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = call_with_attention(operation, *args, **kwargs)
        if id(encoders.get(id(operation), operation)) in stage_end_ids:
            stages.append(keras.tree.flatten(outputs)[0])
        return outputs

    model = rewrite_graph(graph, call_operation)
    if not stages:
        return model
    last_output = max(model.outputs, key=lambda x: x.shape[-1])  # HGNetV2 returns every stage.
    stages = [*(stage for stage in stages if stage is not last_output), last_output]
    return keras.Model(model.input, stages, name=model.name)
