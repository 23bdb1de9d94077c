"""A KerasHub backbone with inserted attention layers, in a form that can be saved."""

import functools
from collections.abc import Iterable, Sequence
from numbers import Number
from types import MethodType
from typing import Any, Self

import keras

from keras_fanl.graph.hub_encoders import is_hub_object, iter_insertion_points
from keras_fanl.graph.traversal import find_layers, is_graph
from keras_fanl.models.attention_graph import LayerFactory, splice_attention


@keras.saving.register_keras_serializable("keras_fanl")
class AttentionBackbone(keras.Model):
    """The Functional model that `insert_attention` makes of a backbone with KerasHub's layers.

    KerasHub saves a backbone as its constructor arguments, and many of its layers cannot be rebuilt
    from their own configs. So this model is saved as the backbone's config plus the insertions.

    Args:
        backbone: A KerasHub backbone. This model takes ownership of its layers.
        target_indices: The operations that attention follows, as indices into
            `iter_insertion_points(backbone)`.
        make_layer: Creates each attention layer.
        name: Defaults to the name of `backbone`.
        stage_indices: The operations whose outputs the model returns. See `splice_attention`.
    """

    def __init__(
        self,
        backbone: keras.Model,
        target_indices: Sequence[int],
        make_layer: LayerFactory,
        name: str | None = None,
        stage_indices: Sequence[int] = (),
    ) -> None:
        operations = [operation for _, operation in iter_insertion_points(backbone)]
        targets = [operations[index] for index in target_indices]
        stage_ends = [operations[index] for index in stage_indices]
        attention_layers, nested_graphs = [], {}

        def make_recorded_layer(*args: Any) -> keras.Layer:
            attention_layers.append(make_layer(*args))
            return attention_layers[-1]

        def rebuild_if_graph(operation: Any) -> Any:
            if is_graph(operation) and id(operation) not in nested_graphs:
                nested_graphs[id(operation)] = splice_attention(
                    operation, targets, make_recorded_layer, rebuild_if_graph
                )
            return nested_graphs.get(id(operation), operation)

        graph = splice_attention(
            backbone, targets, make_recorded_layer, rebuild_if_graph, stage_ends
        )
        super().__init__(inputs=graph.input, outputs=graph.output, name=name or backbone.name)
        # A function hides the references from Keras, which would track them as more sublayers.
        self._serialize_insertions = functools.partial(
            _serialize_insertions, backbone, [*target_indices], [*stage_indices], attention_layers
        )
        self.dtype_policy = backbone.dtype_policy
        self._copy_plain_attributes(backbone)
        _preserve_position_embeddings(self)

    def get_config(self) -> dict[str, Any]:
        frozen = [index for index, layer in enumerate(self._list_layers()) if not layer.trainable]
        return {**self._serialize_insertions(), "frozen_indices": frozen, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        layers = map(keras.saving.deserialize_keras_object, config["attention_layers"])
        model = cls(
            backbone,
            config["target_indices"],
            lambda *_: next(layers),
            config["name"],
            config.get("stage_indices", ()),
        )
        for index, layer in enumerate(model._list_layers()):
            layer.trainable = index not in config["frozen_indices"]
        return model

    def _list_layers(self) -> list[keras.Layer]:
        """Return this model and all its layers, each parent before its sublayers."""
        return [self, *find_layers(self, keras.Layer, sublayers=True).values()]

    def _copy_plain_attributes(self, backbone: keras.Model) -> None:
        """Copy hyperparameters such as `hidden_dim`, which KerasHub's tasks read."""
        for name, value in vars(backbone).items():
            if name.startswith("_") or hasattr(self, name):
                continue
            if all(isinstance(leaf, str | Number | None) for leaf in keras.tree.flatten(value)):
                setattr(self, name, value)


def has_hub_layers(operation: Any) -> bool:
    """Return whether `operation` is a backbone that can be copied only as a whole."""
    if isinstance(operation, AttentionBackbone):
        return True
    is_backbone = is_hub_object(operation) and not hasattr(operation, "preprocessor")
    return is_backbone and is_graph(operation) and any(map(is_hub_object, operation.layers))


def get_insertion_indices(backbone: keras.Model, operations: Iterable[Any]) -> list[int]:
    """Return the indices of those `operations` that are in `iter_insertion_points(backbone)`."""
    ids = set(map(id, operations))
    points = enumerate(iter_insertion_points(backbone))
    return [index for index, (_, operation) in points if id(operation) in ids]


def _serialize_insertions(
    backbone: keras.Model,
    target_indices: list[int],
    stage_indices: list[int],
    attention_layers: list[keras.Layer],
) -> dict[str, Any]:
    return {
        "backbone": keras.saving.serialize_keras_object(backbone),
        "target_indices": target_indices,
        "stage_indices": stage_indices,
        "attention_layers": list(map(keras.saving.serialize_keras_object, attention_layers)),
    }


def _preserve_position_embeddings(model: keras.Model) -> None:
    """Save DINOv2's trained position embeddings as they are: KerasHub resamples or drops them."""
    for layer in find_layers(model, keras.Layer).values():
        if hasattr(layer, "interpolated_position_embeddings"):
            layer.save_own_variables = MethodType(keras.Layer.save_own_variables, layer)
            layer.load_own_variables = MethodType(keras.Layer.load_own_variables, layer)
