"""Classify image files, and write one CSV row for each image or group."""

import csv
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TextIO

import numpy as np

from keras_fanl_runtime.decoding import NoImageError
from keras_fanl_runtime.discovery import Paths, SkippedFile
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.file_batches import iter_file_batches
from keras_fanl_runtime.groups import aggregate_groups
from keras_fanl_runtime.inference import Inputs, concatenate_outputs
from keras_fanl_runtime.listing.cells import format_cell
from keras_fanl_runtime.listing.input_groups import list_groups, resolve_groups
from keras_fanl_runtime.listing.inputs import list_inputs
from keras_fanl_runtime.spec import ClassifierSpec

BASE_COLUMNS = ("label", "probability", "uncertainty", "refer", "reason")
DETAIL_COLUMNS = ("membership", "non_membership", "hesitation")


class Classifier(Protocol):
    """A `keras_fanl.Run` or a `Predictor`."""

    @property
    def spec(self) -> ClassifierSpec: ...

    def predict(self, inputs: Inputs, /) -> dict[str, np.ndarray]: ...


@dataclass
class PredictionSummary:
    """The counts of one call of `predict_files`.

    Attributes:
        predicted_count: The files that were classified.
        failed_count: The files that could not be read.
        skipped_count: The files in the input directories that are not images.
        referred_count: The files that were referred.
        atypical_count: The files with a higher hesitation than 95% of the calibration set.
        has_drifted: Whether `atypical_count` indicates a distribution shift.
        group_count: With `by_group`, the groups that were classified.
        referred_group_count: With `by_group`, the groups that were referred.
    """

    predicted_count: int = 0
    failed_count: int = 0
    skipped_count: int = 0
    referred_count: int = 0
    atypical_count: int = 0
    has_drifted: bool = False
    group_count: int = 0
    referred_group_count: int = 0


def write_predictions(
    classifier: Classifier,
    inputs: Paths | str | os.PathLike[str],
    out: TextIO,
    *,
    details: bool = False,
    by_group: bool = False,
    on_error: Callable[[InputError], object] | None = None,
    on_skip: Callable[[SkippedFile], object] | None = None,
    path_column: str | None = None,
    image_directory: str | None = None,
    group_by: str | None = None,
    group_column: str | None = None,
) -> PredictionSummary:
    """Implement `keras_fanl.predict_files`, which describes the arguments."""
    spec, summary, writer = (
        classifier.spec,
        PredictionSummary(),
        csv.writer(out, lineterminator="\n"),
    )
    calibration = spec.calibration
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    listing = list_inputs(inputs, path_column, image_directory, volumes=len(spec.format.shape) == 4)
    listed_groups = list_groups(listing.sources, spec, group_by, group_column) if by_group else {}

    def skip_file(file: SkippedFile) -> None:
        summary.skipped_count += 1
        if on_skip:
            on_skip(file)

    def write_columns(columns: list[tuple[str, list[Any]]], has_header: bool) -> None:
        if has_header:
            writer.writerow(format_cell(name) for name, _ in columns)
        writer.writerows(zip(*(map(format_cell, values) for _, values in columns), strict=True))

    for file in listing.skipped:
        skip_file(file)
    paths, patient_ids, parts = [], [], []
    for batch in iter_file_batches(listing.paths, spec.format):
        for path, error in batch.errors:
            if isinstance(error, NoImageError):
                skip_file(SkippedFile(path, str(error).removeprefix(f"{path}: ")))
            elif on_error:
                summary.failed_count += 1
                on_error(error)
            else:
                raise error
        if not batch.paths:
            continue
        outputs = classifier.predict(np.stack(batch.images))
        if by_group:
            paths += batch.paths
            patient_ids += batch.patient_ids
            parts.append(outputs)
        else:
            columns = [("file", batch.paths), *_iter_columns(outputs, spec, details)]
            write_columns(columns, has_header=not summary.predicted_count)
        summary.predicted_count += len(batch.paths)
        if calibration:
            summary.referred_count += int(outputs["refer"].sum())
            summary.atypical_count += int(
                np.sum(outputs["hesitation"] > calibration.usual_hesitation)
            )
    if calibration:
        summary.has_drifted = calibration.has_drifted(
            summary.atypical_count, summary.predicted_count
        )
    if parts:
        names = resolve_groups([listed_groups[path] for path in paths], patient_ids)
        # A file without an identifier is a group of its own.
        groups = [
            (name, None) if name else ("", path) for name, path in zip(names, paths, strict=True)
        ]
        outputs = aggregate_groups(
            concatenate_outputs(parts), groups, spec.task, spec.class_names, calibration
        )
        columns = [
            ("group", [name for name, _ in outputs["group"]]),
            ("image_count", outputs["image_count"].tolist()),
            ("first_file", [paths[index] for index in outputs["first_index"]]),
        ]
        write_columns([*columns, *_iter_columns(outputs, spec, details)], has_header=True)
        summary.group_count = len(outputs["group"])
        summary.referred_group_count = int(outputs["refer"].sum()) if calibration else 0
    return summary


def _iter_columns(
    outputs: dict[str, np.ndarray], spec: ClassifierSpec, details: bool
) -> Iterator[tuple[str, list[Any]]]:
    names = BASE_COLUMNS + DETAIL_COLUMNS if details else BASE_COLUMNS
    yield from ((name, outputs[name].tolist()) for name in names if name in outputs)
    if details and "prediction_set" in outputs:
        class_names = np.array(spec.class_names, object)
        yield "prediction_set", ["; ".join(class_names[row]) for row in outputs["prediction_set"]]
    elif details:
        yield from zip(spec.class_names, outputs["probabilities"].T.tolist(), strict=True)
