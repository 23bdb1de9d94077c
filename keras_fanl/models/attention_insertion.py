"""Insert attention layers into an existing model."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_fanl.graph.cloning import clone_layer
from keras_fanl.graph.hub_encoders import (
    find_transformer_stage_ends,
    is_hub_object,
    iter_insertion_points,
)
from keras_fanl.graph.stages import find_stage_ends
from keras_fanl.graph.traversal import is_graph
from keras_fanl.layers.registry import ATTENTION_LAYERS
from keras_fanl.models.attention_backbone import (
    AttentionBackbone,
    get_insertion_indices,
    has_hub_layers,
)
from keras_fanl.models.attention_factory import AttentionFactory
from keras_fanl.models.attention_graph import splice_attention
from keras_fanl.models.layer_state import copy_layer_state
from keras_fanl_runtime.errors import InputError, check_choice

type NamePattern = str | re.Pattern[str]
type LayerSelector = NamePattern | Iterable[NamePattern] | Callable[[keras.Layer], bool]


def insert_attention(
    model: keras.Model,
    after: LayerSelector | None = None,
    attention: str = "fanl",
    **arguments: Any,
) -> keras.Model:
    """Return a copy of `model`, with its weights, that has attention after selected layers.

    Each new layer is blended in with a weight that starts at 0, so the copy computes the same
    outputs as `model` until it is trained. Frozen and quantized layers keep their state, and the
    new layers are trainable. Each FANL is guided by the previous one in the same (sub)model.

    In KerasHub's vision transformers, attention is applied to the patch tokens as a 2D grid. The
    class and register tokens bypass it.

    Args:
        model: A built Functional or Sequential model, or a KerasHub backbone or task. It is not
            modified.
        after: Layer names (`outer/inner`, or only `inner`, for a nested layer), a glob pattern
            such as `"conv*_out"`, a regular expression, or a predicate on layers. Defaults to the
            end of each resolution stage. In a transformer with one resolution, it defaults to the
            input of the last block in each quarter of the depth.
        attention: `"fanl"`, `"se"`, `"cbam"`, `"eca"`, `"ca"` or `"plain"`.
        **arguments: Passed to each attention layer. FANL's `normalize` defaults to `True`.
            `reduction_ratio` defaults to 16, or to less where 16 would leave fewer than 16 hidden
            units.

    Returns:
        An uncompiled Functional model. For a KerasHub task, a task of the same class with the same
        preprocessor and with its default compilation.

    Raises:
        InputError: If `model` has no graph or cannot be copied, or `after` selects no feature map.

    Example:
        ```python
        backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
        backbone.trainable = False
        backbone = keras_fanl.insert_attention(backbone)  # Only the new layers are trainable.
        ```
    """
    check_choice("attention", attention, ATTENTION_LAYERS)
    if not is_graph(model):
        raise InputError(
            "`model` must be a built Functional or Sequential model. "
            f"Received: model={model.name!r} of type {type(model).__name__}"
        )
    is_task = is_hub_object(model) and hasattr(model, "preprocessor")
    graph = model.backbone if is_task else model
    factory = AttentionFactory(graph, attention, arguments)
    if after is None:
        targets = find_transformer_stage_ends(graph) or find_stage_ends(graph, factory.channel_axis)
    else:
        targets = _select_operations(model, after)
    result = _ModelCopier(targets, factory).copy_model(graph)
    if not targets or len(factory.layers) < len(set(map(id, targets))):
        raise InputError(
            f"`after` must select layers of model '{graph.name}' that return a feature map. "
            f"Received: after={after!r}"
        )
    factory.initialize_layers()
    return _copy_task(model, result) if is_task else result


class _ModelCopier:
    """Copies a model with its state, and inserts attention after each of `targets`."""

    def __init__(self, targets: list[Any], factory: AttentionFactory) -> None:
        self.targets, self.make_layer = targets, factory.make_layer
        self.clones: dict[int, tuple[Any, Any]] = {}  # `(original, clone)` by `id(original)`

    def copy_model(self, model: keras.Model) -> keras.Model:
        result = self._get_clone(model)
        for original, clone in self.clones.values():  # The clones are built by now.
            is_leaf = isinstance(original, keras.Layer) and not is_graph(original)
            if is_leaf and clone is not original:
                copy_layer_state(original, clone)
        return result

    def _get_clone(self, operation: Any) -> Any:
        if id(operation) not in self.clones:
            self.clones[id(operation)] = operation, self._clone_operation(operation)
        return self.clones[id(operation)][1]

    def _clone_operation(self, operation: Any) -> Any:
        if has_hub_layers(operation):
            return self._clone_backbone(operation)
        if is_graph(operation):
            return splice_attention(operation, self.targets, self.make_layer, self._get_clone)
        try:
            return clone_layer(operation)
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            hint = " Call the KerasHub backbone as one layer instead of reusing its `output`."
            raise InputError(
                f"Each layer of `model` must support `from_config`, but '{operation.name}' of type "
                f"{type(operation).__name__} does not.{hint if is_hub_object(operation) else ''}"
            ) from error

    def _clone_backbone(self, backbone: keras.Model) -> keras.Model:
        clone = clone_layer(backbone)
        copy_layer_state(backbone, clone)
        indices = get_insertion_indices(backbone, self.targets)
        return AttentionBackbone(clone, indices, self.make_layer)


def _copy_task(task: keras.Model, backbone: keras.Model) -> keras.Model:
    """Copy a KerasHub task with another `backbone`, so that it still applies its preprocessor."""
    clone = clone_layer(task, backbone=backbone)
    for original, operation in zip(task.operations, clone.operations, strict=True):
        if isinstance(original, keras.Layer) and original is not task.backbone:
            copy_layer_state(original, operation)
    return clone


def _select_operations(model: keras.Model, after: LayerSelector) -> list[Any]:
    candidates = list(iter_insertion_points(model))
    if callable(after):
        return [layer for _, layer in candidates if isinstance(layer, keras.Layer) and after(layer)]
    selected = []
    for pattern in [after] if isinstance(after, str | re.Pattern) else after:
        matches = [
            operation
            for path, operation in candidates
            if _match_name(pattern, path) or _match_name(pattern, operation.name)
        ]
        if not matches:
            raise InputError(
                f"`after` must match a layer of model '{model.name}'. Received: after={pattern!r}"
            )
        selected += matches
    return selected


def _match_name(pattern: NamePattern, name: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return bool(pattern.search(name))
    try:
        return fnmatch.fnmatchcase(name, pattern) or bool(re.fullmatch(pattern, name))
    except re.error:  # A glob pattern need not be a valid regular expression.
        return False
