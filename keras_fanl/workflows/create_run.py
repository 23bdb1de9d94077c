"""Turn a classifier that the user has trained into a run directory."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fanl import datasets
from keras_fanl.datasets import Dataset, Reading
from keras_fanl.datasets.iterables import from_iterables
from keras_fanl.datasets.sources import Data
from keras_fanl.graph.rewriting import call_inline
from keras_fanl.layers import Standardize
from keras_fanl.models.backbone_classifier import convert_channels
from keras_fanl.runs.leakage import remove_leaks
from keras_fanl.runs.record import make_record
from keras_fanl.runs.run import Run
from keras_fanl.runs.staging import check_output_directory, stage_run
from keras_fanl.training.model_factory import check_split_sizes
from keras_fanl.uncertainty.head import resolve_input_shape
from keras_fanl.uncertainty.probing import convert_to_logits, resolve_from_logits, trace_classifier
from keras_fanl.workflows.finalization import (
    build_classifier,
    calibrate_and_score,
    save_and_verify,
    save_results,
)
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import lock_directory, to_json, write_text
from keras_fanl_runtime.run_layout import CACHE_DIRECTORY, RECORD_FILE
from keras_fanl_runtime.tasks import Task

logger = logging.getLogger("keras_fanl")


def create_run(
    model: keras.Model,
    data: Data | Sequence[Any],
    out: str | os.PathLike[str],
    *,
    from_logits: bool | None = None,
    class_names: Sequence[str] | None = None,
    overwrite: bool = False,
    **reading_settings: Any,
) -> Run:
    """Save a trained classifier as a run, with an uncertainty head and a calibration.

    `evaluate`, `predict`, `calibrate`, `explain` and `export` then work on it.

    Args:
        model: A model with one channels-last input and one output of logits or probabilities, with
            or without FANL. It receives the values of `data` unchanged, which are 0–255 for
            ordinary image files. It is not modified.
        data: The data with the splits that `model` was trained with: anything that `train` takes,
            or a tuple `(train, val)` or `(train, val, test)`. Each item of a tuple is an
            `(images, labels)` pair of arrays, a batched `tf.data.Dataset`, a
            `keras.utils.PyDataset` or a torch `DataLoader`.
        out: The run directory, which must be new or empty.
        from_logits: Whether `model` returns logits. By default, this follows from its last layer
            or its compiled loss.
        class_names: The name of each class, in the order of the model's outputs.
        overwrite: Whether to replace a run in `out`.
        **reading_settings: Fields of `datasets.Reading`. Files are resized to the model's input.

    Returns:
        The saved run.

    Raises:
        InputError: If the model does not fit the data, if it cannot be loaded again without
            executing code, or if `from_logits` or the class order is ambiguous.

    Example:
        ```python
        model.fit(train_batches, validation_data=val_batches, epochs=10)
        run = keras_fanl.create_run(model, (train_batches, val_batches), "runs/custom")
        keras_fanl.export(run, "onnx")
        ```
    """
    out, reading = Path(out), Reading(**reading_settings)
    with lock_directory(out):
        check_output_directory(out, overwrite)
        dataset, reading = _load_dataset(model, data, class_names, reading, out / CACHE_DIRECTORY)
        dataset = remove_leaks(dataset)
        check_split_sizes(dataset)
        network = _build_network(model, dataset, from_logits)
        dataset = _match_class_count(dataset, network.output_shape[1])
        with stage_run(out, dataset.sha256) as staging:
            classifier = save_and_verify(
                build_classifier(network, dataset), network, dataset, staging
            )
            record = make_record(dataset, reading, modality=dataset.modality)
            run, metrics = calibrate_and_score(staging, record, classifier, dataset)
            save_results(run, metrics, dataset)
            write_text(staging / RECORD_FILE, to_json(record))
    return replace(run, path=out)


def _load_dataset(
    model: keras.Model, data: Any, class_names: Sequence[str] | None, reading: Reading, cache: Path
) -> tuple[Dataset, Reading]:
    if isinstance(data, tuple | list):
        return from_iterables(data, class_names), reading
    if not isinstance(data, Dataset | str | os.PathLike):
        raise InputError(
            "`data` must be a path, a dataset name, a `Dataset`, or a tuple (train, val[, test]). "
            f"Received: {type(data).__name__}"
        )
    shape = getattr(model, "input_shape", ())
    if (
        reading.image_size is None
        and isinstance(shape, tuple)
        and len(shape) > 3
        and all(shape[1:])
    ):
        reading = replace(reading, image_size=shape[1:-1])
    dataset = datasets.load(data, reading=reading, cache=cache)
    names = list(dataset.class_names)
    if class_names is not None and not dataset.has_class_names:
        dataset = replace(dataset, class_names=tuple(class_names))
    elif class_names is not None and list(class_names) != names:
        reading = replace(reading, class_order=tuple(class_names))
        dataset = datasets.load(data, reading=reading, cache=cache)
    is_path = dataset.from_files and not isinstance(data, Dataset)
    if is_path and class_names is None and not reading.class_order and names != sorted(names):
        raise InputError(
            f"The model's class order is ambiguous: keras-fanl orders the classes {names}, "
            f"and other loaders {sorted(names)}. Set `class_names`."
        )
    if is_path and dataset.generated_splits:
        logger.warning(
            "%s has no %s split, so it was generated as `datasets.load` does. The scores hold only "
            "if the model was trained on that function's train split.",
            *(dataset.name, " or ".join(dataset.generated_splits)),
        )
    return dataset, reading


def _build_network(model: keras.Model, dataset: Dataset, from_logits: bool | None) -> keras.Model:
    """Return `model` as a flat graph from the samples of `dataset` to logits."""
    shape = resolve_input_shape(model, dataset.input_shape)
    x = inputs = keras.Input(dataset.input_shape)
    if dataset.format.units == "z-score":
        x = Standardize(dtype="float32")(x)
    if len(shape) < len(dataset.input_shape):
        x = keras.layers.Reshape(shape)(x)
    elif channel_count := getattr(model, "input_shape", shape)[-1]:
        x = convert_channels(x, channel_count)
    graph = trace_classifier(model, x.shape[1:])
    outputs = call_inline(graph, x)
    examples = np.asarray(dataset.split("val").images[:32])
    from_logits = resolve_from_logits(model, keras.Model(inputs, outputs), examples, from_logits)
    logits = convert_to_logits(outputs, from_logits, dataset.task.is_multi_label)
    return trace_classifier(keras.Model(inputs, logits), dataset.input_shape)


def _match_class_count(dataset: Dataset, output_count: int) -> Dataset:
    """Number the classes that the model has and the arrays lack."""
    class_count = len(dataset.class_names)
    if class_count == output_count:
        return dataset
    if dataset.has_class_names or dataset.task.is_multi_label or class_count > output_count:
        raise InputError(
            f"`model` must have one output for each of the {class_count} classes of "
            f"{dataset.name}. Received: {output_count} outputs"
        )
    return replace(dataset, class_names=tuple(map(str, range(output_count))), task=Task.MULTI_CLASS)
