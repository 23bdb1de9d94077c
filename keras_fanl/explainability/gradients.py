"""The feature maps of any classifier, with the gradients of a class score."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import jit_if_jax
from keras_fanl.graph.hub_encoders import (
    GridShape,
    find_transformer_stage_ends,
    inline_encoders,
    trace_tokens,
)
from keras_fanl.graph.rewriting import install_call_hooks, rewrite_graph, trace_graph
from keras_fanl.graph.stages import find_stage_ends
from keras_fanl.graph.traversal import find_layers, is_graph
from keras_fanl.layers.patch_grid import TokensToGrid
from keras_fanl.types import Tensor
from keras_fanl_runtime.errors import InputError

MAX_BATCH_VALUES = 2**20  # Of the input. The backward pass keeps every activation in memory.


class FeatureMap(NamedTuple):
    """One layer's output and the gradient of the class score. Both are (N, *spatial, channels)."""

    activations: np.ndarray
    gradients: np.ndarray


class GradientProbe:
    """Differentiates a class score with respect to a model's feature maps.

    Each gradient is total: it includes every path from the feature map to the logits. A
    transformer's patch tokens are arranged on their grid, without its class token.

    Args:
        model: A model with one input that returns logits. It is not modified.
        input_shape: The shape of one sample.
        layer: The path of one channels-last layer. Defaults to the end of each stage.

    Raises:
        InputError: If `layer` is not a layer of `model`, or if `model` has no feature map.
    """

    def __init__(
        self, model: keras.Model, input_shape: tuple[int, ...], layer: str | None = None
    ) -> None:
        self._grids: dict[int, GridShape] = {}  # These two are keyed by an operation's `id`.
        self._replacements: dict[int, Any] = {}
        graph = self._expose_blocks(trace_graph(model, input_shape))
        if layer is None:
            targets = find_transformer_stage_ends(graph) or find_stage_ends(graph, -1)
        elif layer in (layers := find_layers(model, keras.Layer)):
            targets = [self._replacements.get(id(layers[layer]), layers[layer])]
        else:
            raise InputError(f"`layer` must name a layer of the model. Received: layer={layer!r}")
        if not targets:
            raise InputError(f"`model` must have a feature map. Received: model={model.name!r}")
        self._transform: Callable[[Any, Tensor], Tensor]
        self._graph = install_call_hooks(graph, dict.fromkeys(map(id, targets), self._call_hook))
        self._differentiate = jit_if_jax(self._compute_gradients)
        self.class_count = graph.outputs[0].shape[-1]

    def iter_batches(
        self, images: np.ndarray, logit_weights: np.ndarray
    ) -> Iterator[list[FeatureMap]]:
        """Yield the feature maps of consecutive batches of `images`, from shallow to deep.

        Args:
            images: Model inputs, (N, *input_shape).
            logit_weights: The class score is the dot product of these, (N, classes), and the
                logits.
        """
        batch_size = max(MAX_BATCH_VALUES // math.prod(images.shape[1:]), 1)
        for start in range(0, len(images), batch_size):
            arrays = (array[start : start + batch_size] for array in (images, logit_weights))
            pairs = self._differentiate(*(ops.convert_to_tensor(x, "float32") for x in arrays))
            yield [FeatureMap(*map(ops.convert_to_numpy, pair)) for pair in pairs]

    def _expose_blocks(self, graph: keras.Model) -> keras.Model:
        """Return `graph` with KerasHub's encoders inlined, and record their patch grids."""

        def call_exposed(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(operation, keras.Model):
                return operation(*args, **kwargs)
            nested = operation if is_graph(operation) else trace_graph(operation, args[0].shape[1:])
            self._replacements[id(operation)] = exposed = self._expose_blocks(nested)
            return exposed(args[0])

        graph, encoders = inline_encoders(graph)
        for marker in graph.layers:
            if id(marker) in encoders:
                self._replacements[id(encoders[id(marker)])] = marker
        if any(isinstance(layer, keras.Model) for layer in graph.layers):
            graph = rewrite_graph(graph, call_exposed)
        self._grids |= trace_tokens(graph).grids
        return graph

    def _call_hook(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        first, *others = keras.tree.flatten(outputs)
        return keras.tree.pack_sequence_as(outputs, [self._transform(operation, first), *others])

    def _compute_gradients(self, images: Tensor, logit_weights: Tensor) -> list[list[Tensor]]:
        """Record the feature maps, then differentiate with respect to zeros added to them."""
        grids, activations = [], []

        def record_output(operation: Any, output: Tensor) -> Tensor:
            grids.append(self._grids.get(id(operation)))
            activations.append(ops.stop_gradient(output))
            return output

        def compute_scores(offsets: list[Tensor]) -> Tensor:
            remaining = iter(offsets)
            self._transform = lambda _, output: output + next(remaining)
            return ops.cast(self._graph(images, training=False), "float32") * logit_weights

        self._transform = record_output
        self._graph(images, training=False)
        gradients = ops.grad(compute_scores)(list(map(ops.zeros_like, activations)))
        return [
            [_arrange_on_grid(ops.cast(tensor, "float32"), grid) for tensor in pair]
            for grid, *pair in zip(grids, activations, gradients, strict=True)
        ]


def _arrange_on_grid(tensor: Tensor, grid: GridShape | None) -> Tensor:
    return tensor if grid is None else TokensToGrid(grid, dtype="float32").call(tensor)
