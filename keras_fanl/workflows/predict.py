"""Classify image files with a run's Keras model."""

from collections.abc import Callable
from typing import Any, TextIO

from keras_fanl.datasets import Reading
from keras_fanl.runs.run import RunLike, load
from keras_fanl_runtime.discovery import Paths, SkippedFile
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.file_prediction import PredictionSummary, write_predictions


def predict_files(
    run: RunLike,
    inputs: Paths,
    out: TextIO,
    *,
    details: bool = False,
    by_group: bool = False,
    on_error: Callable[[InputError], object] | None = None,
    on_skip: Callable[[SkippedFile], object] | None = None,
    **reading_settings: Any,
) -> PredictionSummary:
    """Write one CSV row for each image, or for each patient or slide.

    Args:
        run: A run or its directory.
        inputs: Image files, directories of them, and manifests, which need no label column.
        out: An open text file.
        details: Whether to add μ, ν, π and the prediction set or, for a multi-label task, the
            probability of each finding.
        by_group: Whether to write one row for each patient or slide.
        on_error: Called for each unreadable file, which then gets no row.
        on_skip: Called for each file that is not an image, with its `path` and the `reason`.
        **reading_settings: Fields of `datasets.Reading` that find the files and their groups:
            `path_column`, `image_directory`, `group_by` and `group_column`.

    Returns:
        The counts of classified, referred and unreadable files.

    Raises:
        InputError: At the first unreadable file, if `on_error` is `None`. With `by_group`, if
            no group is found.

    Example:
        ```python
        with open("predictions.csv", "w", newline="", encoding="utf-8") as file:
            keras_fanl.predict_files(run, ["new-site"], file)
        ```
    """
    reading = Reading(**reading_settings)
    return write_predictions(
        load(run),
        inputs,
        out,
        details=details,
        by_group=by_group,
        on_error=on_error,
        on_skip=on_skip,
        path_column=reading.path_column,
        image_directory=reading.image_directory,
        group_by=reading.group_by,
        group_column=reading.group_column,
    )
