"""Validate image and label arrays, and build a dataset from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fanl.datasets.dataset import MAX_CLASSES, Dataset, Split
from keras_fanl.datasets.splitting import SPLITS
from keras_fanl_runtime.arrays import Images, LazyRows
from keras_fanl_runtime.errors import InputError, check_choice
from keras_fanl_runtime.input_format import check_finite
from keras_fanl_runtime.tasks import MISSING_LABEL, Task

MAX_CHANNELS = 4


def from_arrays(
    train: tuple[Any, Any] | None = None,
    val: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
    *,
    class_names: Sequence[str] | None = None,
    task: str | None = None,
    modality: str | None = None,
    name: str = "arrays",
) -> Dataset:
    """Create a dataset from `(images, labels)` pairs. Training needs `train` and `val`.

    Args:
        train: Raw images of shape (N, *spatial, channels), and labels. A last axis longer
            than 4 is spatial, with one channel. Labels are class indices of shape (N,) or
            (N, 1), or one-hot or multi-label indicators of shape (N, classes), in which −1 or
            NaN marks a missing label.
        val: The validation split, for calibration and for monitoring.
        test: The test split, for reporting only.
        class_names: One name for each class. Defaults to the class indices.
        task: `"multi-class"`, `"binary"`, `"ordinal"` or `"multi-label"`. By default it is
            inferred from the labels, and is never ordinal. Indicators are one-hot if every row
            of every split has exactly one positive.
        modality: A key of `keras_fanl.augmentation.MODALITIES`.
        name: The name of the dataset in messages and reports.

    Returns:
        The validated dataset.

    Raises:
        InputError: If an array is invalid, or the splits are inconsistent.

    Example:
        ```python
        images = np.random.default_rng(0).integers(0, 256, (60, 28, 28), "uint8")
        labels = np.arange(60) % 2
        dataset = keras_fanl.datasets.from_arrays(
            (images[:40], labels[:40]), (images[40:], labels[40:]), class_names=["a", "b"]
        )
        ```
    """
    splits = {}
    for split, pair in zip(SPLITS, (train, val, test), strict=True):
        if pair is not None:
            images = _validate_images(f"{name}: {split}", pair[0])
            splits[split] = Split(images, _validate_labels(f"{name}: {split}", pair[1], images))
    if not splits:
        raise InputError(f"{name} has no split. Expected at least one of {', '.join(SPLITS)}.")
    if task != Task.MULTI_LABEL:
        splits = _decode_one_hot(splits)
    _check_consistency(name, splits)

    labels = next(iter(splits.values())).labels
    is_multi_label = labels.ndim == 2
    # The first split determines the class count, so that a stray label in another is rejected.
    class_count = labels.shape[1] if is_multi_label else max(int(labels.max()) + 1, 2)
    names = tuple(map(str, range(class_count) if class_names is None else class_names))
    if len(set(names)) != len(names) or (is_multi_label and len(names) != class_count):
        raise InputError(
            f"{name}: `class_names` must have one distinct name for each class. "
            f"Received: class_names={names}"
        )
    resolved_task = resolve_task(name, task, is_multi_label, len(names))
    max_label = 1 if is_multi_label else len(names) - 1
    for split, (_, labels) in splits.items():
        if labels.max() > max_label:
            raise InputError(
                f"{name}: {split} label {labels.max()} is out of range; expected 0 to {max_label}."
            )
    return Dataset(
        name, splits, names, resolved_task, modality, has_class_names=class_names is not None
    )


def resolve_task(name: str, task: str | None, is_multi_label: bool, class_count: int) -> Task:
    """Return the requested `task`, or the one that the labels of the dataset `name` imply.

    Raises:
        InputError: If `task` is unknown, or does not fit the labels.
    """
    if is_multi_label:
        inferred = Task.MULTI_LABEL
    else:
        inferred = Task.BINARY if class_count == 2 else Task.MULTI_CLASS
    if task is None:
        return inferred
    check_choice("task", task, [member.value for member in Task])
    if task != inferred and (is_multi_label or task in (Task.BINARY, Task.MULTI_LABEL)):
        raise InputError(
            f"{name}: `task` does not fit the labels, which are {inferred}. Received: task={task}"
        )
    return Task(task)


def is_one_hot(indicators: np.ndarray) -> np.ndarray:
    """Return whether each row of `indicators` has a single 1 and otherwise zeros."""
    return (np.count_nonzero(indicators, axis=1) == 1) & (indicators.sum(axis=1) == 1)


def _decode_one_hot(splits: dict[str, Split]) -> dict[str, Split]:
    """Convert indicators to class indices if they are one-hot in all splits."""
    if not all(is_one_hot(labels).all() for _, labels in splits.values() if labels.ndim == 2):
        return splits
    return {
        name: Split(images, labels.argmax(axis=1) if labels.ndim == 2 else labels)
        for name, (images, labels) in splits.items()
    }


def _check_consistency(name: str, splits: dict[str, Split]) -> None:
    properties = {
        "images": {split: images.shape[1:] for split, (images, _) in splits.items()},
        "labels": {split: labels.shape[1:] for split, (_, labels) in splits.items()},
        "pixel types": {
            split: "8-bit" if images.dtype == np.uint8 else "not 8-bit"
            for split, (images, _) in splits.items()
        },
    }
    for description, values in properties.items():
        if len(set(values.values())) > 1:
            raise InputError(f"{name}: the splits' {description} differ. Received: {values}")


def _validate_images(name: str, images: Any) -> Images:
    """Return `images` with a channel axis."""
    images = images if isinstance(images, LazyRows) else np.asarray(images)
    check_finite(images, f"{name} images")
    shape = images.shape
    if images.ndim > 3 and shape[1] <= MAX_CHANNELS < shape[-1]:
        raise InputError(
            f"{name} images appear to be channels-first; expected the channel axis last. "
            f"Received: shape={shape}"
        )
    if images.ndim == 2 or (images.ndim in (3, 4) and shape[-1] > MAX_CHANNELS):
        images = images[..., None]
    if not 3 <= images.ndim <= 5:
        raise InputError(f"{name} images must have 1 to 3 spatial axes. Received: shape={shape}")
    return images


def _validate_labels(name: str, labels: Any, images: Images) -> np.ndarray:
    """Return `labels` as int64 class indices or multi-label indicators."""
    labels = np.asarray(labels)
    if labels.ndim not in (1, 2) or len(labels) != len(images):
        raise InputError(f"{name} has {len(images)} images but labels of shape {labels.shape}.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), MISSING_LABEL, labels)
    if labels.dtype.kind not in "buif" or np.any(labels != np.round(labels.astype(float))):
        raise InputError(f"{name} labels must be integers. Received: dtype={labels.dtype}")
    min_label = MISSING_LABEL if labels.ndim == 2 else 0
    for label in labels.min(), labels.max():
        if not min_label <= label < MAX_CLASSES:
            raise InputError(
                f"{name} label {label} is out of range; expected {min_label} to at most "
                f"{MAX_CLASSES - 1}."
            )
    if labels.ndim == 2 and labels.min() == MISSING_LABEL and not (labels == 0).any():
        raise InputError(
            f"{name} labels contain −1 but no 0. Expected 0 for a negative label, and −1 only "
            "for a missing one."
        )
    return labels.astype(np.int64)
