"""Find the layers that end a model's resolution stages."""

from typing import Any, NamedTuple

import keras
from keras import KerasTensor, layers

from keras_fanl.graph.hub_encoders import inline_encoders
from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.graph.traversal import is_graph, to_functional

PADDING_LAYERS = (layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D)
PLACEHOLDER_SIZE = 256  # Replaces an unknown dimension while tracing.

type Size = tuple[int, ...]


def find_stage_ends(model: keras.Model, channel_axis: int) -> list[Any]:
    """Return the operations that produce the last feature map of each resolution.

    Preprocessing, padding, globally pooled branches and a decoder's output are not stages.

    Args:
        model: A Functional or built Sequential model. Nested models are entered.
        channel_axis: -1 for channels-last feature maps, 1 for channels-first.
    """
    model, _ = inline_encoders(model)
    inputs = keras.tree.map_structure(_make_static_input, to_functional(model).input)
    tracer = _StageTracer(keras.tree.flatten(inputs), channel_axis)
    rewrite_graph(model, tracer.trace_call, inputs)
    return tracer.get_stage_ends()


class _Origin(NamedTuple):
    """How a feature map was computed."""

    operation: Any  # `None` if the producer cannot end a stage
    follows_convolution: bool
    size: Size  # Without explicit padding

    @property
    def stage_ends(self) -> list[Any]:
        return [self.operation] if self.operation is not None and self.follows_convolution else []


class _StageTracer:
    """Follows feature maps through a graph and records where their resolution changes."""

    def __init__(self, inputs: list[KerasTensor], channel_axis: int) -> None:
        self.channel_axis = channel_axis
        self.origins = {
            id(x): _Origin(None, False, self._get_size(x)) for x in inputs if len(x.shape) > 2
        }
        self.encoder_ends: dict[Size, list[Any]] = {}
        self.decoder_ends: dict[Size, list[Any]] = {}
        self.nested_ends: list[Any] = []
        self.last_map: KerasTensor | None = None

    def trace_call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        nested_ends = find_stage_ends(operation, self.channel_axis) if is_graph(operation) else []
        has_own_stages = len(nested_ends) > 1  # A nested single-stage block counts as one layer.
        if has_own_stages:
            self.nested_ends += nested_ends
        if input_maps := [x for x in keras.tree.flatten(args) if id(x) in self.origins]:
            x = max(input_maps, key=self._get_size)
            for y in keras.tree.flatten(outputs):
                if len(y.shape) == len(x.shape) and not self._is_global_pooling(operation, x, y):
                    self._record_feature_map(operation, x, y, has_own_stages)
        return outputs

    def get_stage_ends(self) -> list[Any]:
        if self.last_map is not None and not self.decoder_ends:
            origin = self.origins[id(self.last_map)]
            self.encoder_ends.setdefault(origin.size, origin.stage_ends)
        groups = self.nested_ends, *self.encoder_ends.values(), *self.decoder_ends.values()
        return [operation for group in groups for operation in group]

    def _record_feature_map(
        self, operation: Any, x: KerasTensor, y: KerasTensor, has_own_stages: bool
    ) -> None:
        origin, output_size = self.origins[id(x)], self._get_size(y)
        if isinstance(operation, PADDING_LAYERS):  # Converted models pad before each convolution.
            self.origins[id(y)] = origin
            return
        if output_size != origin.size and origin.stage_ends:
            ends = self.decoder_ends if output_size > self._get_size(x) else self.encoder_ends
            ends.setdefault(origin.size, origin.stage_ends)
        if has_own_stages:  # The end of this resolution is already in `nested_ends`.
            self.encoder_ends.setdefault(output_size, [])
        has_convolution = any(len(w.shape) > 2 for w in getattr(operation, "weights", ()))
        self.origins[id(y)] = _Origin(
            None if has_own_stages else operation,
            origin.follows_convolution or has_convolution,
            output_size,
        )
        self.last_map = y

    def _is_global_pooling(self, operation: Any, x: KerasTensor, y: KerasTensor) -> bool:
        is_collapsed = max(self._get_size(y), default=1) == 1 and max(self._get_size(x)) >= 4
        return is_collapsed or "Global" in type(operation).__name__

    def _get_size(self, x: KerasTensor) -> Size:
        return x.shape[1:-1] if self.channel_axis == -1 else x.shape[2:]


def _make_static_input(x: KerasTensor) -> KerasTensor:
    shape = [size or PLACEHOLDER_SIZE for size in x.shape[1:]]
    return keras.Input(shape, dtype=x.dtype, name=x.name)
