"""Expose the logits and the descriptors of any classifier as outputs of one Functional model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_fanl.datasets import Split
from keras_fanl.graph.rewriting import flatten_graph, rewrite_graph, trace_graph
from keras_fanl.graph.runner import run_model
from keras_fanl.graph.stages import find_stage_ends
from keras_fanl.graph.traversal import iter_operations
from keras_fanl.layers import FANL, ImageStatistics, Pool, Standardize, Views
from keras_fanl_runtime.errors import InputError

MIN_PROBABILITY = 1e-30


class Features(NamedTuple):
    """The outputs of an extractor for N samples, with their labels.

    Attributes:
        logits: Of shape (N, classes).
        descriptors: Of shape (N, features).
        statistics: The result of `layers.ImageStatistics`.
        labels: Class indices of shape (N,), or indicators of shape (N, classes).
    """

    logits: np.ndarray
    descriptors: np.ndarray
    statistics: np.ndarray
    labels: np.ndarray


def trace_classifier(model: keras.Model, input_shape: Sequence[int]) -> keras.Model:
    """Return `model` as a flat Functional model that shares its weights.

    Raises:
        InputError: If it cannot be traced, or does not have one output of shape (N, classes).
    """
    graph = flatten_graph(trace_graph(model, input_shape))
    shapes = [output.shape for output in graph.outputs]
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise InputError(
            f"`model` must have one output of shape (batch, classes). Received: shapes {shapes}"
        )
    return graph


def build_extractor(
    model: keras.Model, pixel_range: tuple[float, float] | None = None
) -> keras.Model:
    """Return a model from the input of a Functional `model` to `[logits, descriptors, statistics]`.

    The descriptors are the inputs of a `Concatenate` layer named `descriptors`. Without one, they
    are the channel means of the inputs of the FANL layers, or else those of each stage's output, or
    else the input of the last `Dense` layer, or else the output. The statistics are those of the
    image as the network receives it: after the preprocessing layers of a run, or else as it enters
    `model`, with values in `pixel_range`.
    """
    graph = flatten_graph(model)
    declared, fanl_inputs, stage_outputs, dense_inputs, images = [], [], [], [], []
    has_descriptors = any(isinstance(x, FANL) or _is_descriptor_layer(x) for x in graph.layers)
    stage_end_ids = set() if has_descriptors else set(map(id, find_stage_ends(graph, -1)))
    view_count = 1

    def collect_features(operation: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal view_count
        outputs = operation(*args, **kwargs)
        if _is_descriptor_layer(operation):
            declared.extend(args[0])
        elif isinstance(operation, FANL):
            is_channels_last = operation.data_format == "channels_last"
            fanl_inputs.append(args[0] if is_channels_last else ops.moveaxis(args[0], 1, -1))
        elif isinstance(operation, Views):
            view_count = operation.count
        elif isinstance(operation, Standardize) or operation.name == "unit_range":
            images.append(
                (outputs, view_count, None if isinstance(operation, Standardize) else (-1, 1))
            )
        elif isinstance(operation, keras.layers.Dense) and len(args[0].shape) == 2:
            dense_inputs.append(args[0])
        elif id(operation) in stage_end_ids and max(outputs.shape[1:-1]) > 1:
            stage_outputs.append(outputs)
        return outputs

    graph = rewrite_graph(graph, collect_features)
    features = declared or fanl_inputs or stage_outputs or dense_inputs[-1:] or graph.outputs
    pool = Pool(view_count, dtype="float32", name=make_unique_name(graph, "descriptors"))
    image, image_view_count, image_range = (
        images[-1] if images else (graph.inputs[0], 1, pixel_range)
    )
    image = image if len(image.shape) > 2 else ops.expand_dims(image, -1)
    statistics = ImageStatistics(image_range, name=make_unique_name(graph, "image_statistics"))(
        image
    )
    if image_view_count > 1:
        name = make_unique_name(graph, "mean_statistics")
        statistics = Pool(image_view_count, dtype="float32", name=name)([statistics])
    logits = convert_to_logits(graph.outputs[0], from_logits=True, multi_label=True)
    return keras.Model(graph.input, [logits, pool(features), statistics])


def build_probe(model: keras.Model) -> keras.Model:
    """Return the first two outputs of `build_extractor` as a model: `[logits, descriptors]`."""
    extractor = build_extractor(model)
    return keras.Model(extractor.input, extractor.outputs[:2])


def get_stage_widths(extractor: keras.Model) -> list[int]:
    """Return the number of descriptors from each stage, for the result of `build_extractor`."""
    pools = (x for x in reversed(extractor.layers) if isinstance(x, Pool))
    pool = next(x for x in pools if x.output is extractor.outputs[1])
    return [x.shape[-1] for x in keras.tree.flatten(pool.input)]


def extract_features(extractor: keras.Model, split: Split) -> Features:
    """Run the result of `build_extractor` on every sample of `split`."""
    logits, descriptors, statistics = run_model(extractor, split.images)
    return Features(logits, descriptors, statistics, split.labels)


def _is_descriptor_layer(operation: Any) -> bool:
    return isinstance(operation, keras.layers.Concatenate) and operation.name == "descriptors"


def make_unique_name(model: keras.Model, name: str) -> str:
    """Return `name`, with underscores appended until no layer of `model` has it."""
    existing = {path for path, _ in iter_operations(model)}
    while name in existing:
        name += "_"
    return name


def resolve_from_logits(
    model: keras.Model, graph: keras.Model, images: np.ndarray, from_logits: bool | None
) -> bool:
    """Return whether a classifier outputs logits rather than probabilities.

    Args:
        model: The classifier, whose compiled loss is consulted.
        graph: The result of `trace_classifier`, whose last operation is consulted.
        images: A few inputs. Outputs outside [0, 1] rule out probabilities.
        from_logits: The caller's statement, or `None` to infer it.

    Raises:
        InputError: If the answer is ambiguous, or if `from_logits=False` contradicts the outputs.
    """
    if from_logits is None:
        from_logits = _infer_from_last_operation(graph.operations[-1])
    if from_logits is None:
        from_logits = getattr(getattr(model, "loss", None), "from_logits", None)
    if from_logits:
        return True
    outputs = run_model(graph, images)
    in_unit_range = outputs.min() >= 0 and outputs.max() <= 1 + 1e-3
    if from_logits is None and in_unit_range:
        raise InputError(
            f"Cannot tell whether '{model.name}' returns logits or probabilities. "
            "Set `from_logits` to True or False. Received: from_logits=None"
        )
    if from_logits is not None and not in_unit_range:
        raise InputError(
            f"from_logits=False requires outputs in [0, 1]. "
            f"Received: outputs from {outputs.min():.3g} to {outputs.max():.3g}"
        )
    return not in_unit_range


def convert_to_logits(outputs: KerasTensor, from_logits: bool, multi_label: bool = False) -> Any:
    """Return float32 logits with one column for each class. A single output is a binary task."""
    if outputs.dtype != "float32":
        outputs = ops.cast(outputs, "float32")
    if multi_label and not from_logits:
        return _compute_log(outputs) - _compute_log(1 - outputs)
    if outputs.shape[1] == 1 and not multi_label:
        outputs = ops.concatenate([outputs * 0 if from_logits else 1 - outputs, outputs], axis=1)
    return outputs if from_logits else _compute_log(outputs)


def _compute_log(probabilities: KerasTensor) -> KerasTensor:
    return ops.log(ops.maximum(probabilities, MIN_PROBABILITY))


def _infer_from_last_operation(operation: Any) -> bool | None:
    activation = getattr(getattr(operation, "activation", None), "__name__", None)
    if (activation or type(operation).__name__.lower()) in ("softmax", "sigmoid"):
        return False
    return True if isinstance(operation, keras.layers.Dense) and activation == "linear" else None
