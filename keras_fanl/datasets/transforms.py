"""Apply reading options to a dataset that is already in memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_fanl.datasets.classes import apply_class_order
from keras_fanl.datasets.collection import split_samples
from keras_fanl.datasets.dataset import MANIFEST_OPTIONS, Dataset, Reading, Split
from keras_fanl.datasets.pixels import allocate_array
from keras_fanl.datasets.splitting import get_split_indices
from keras_fanl_runtime.loading import resize_image

FILE_OPTIONS = ("group_by", "layout", *MANIFEST_OPTIONS)


def apply_reading(dataset: Dataset, reading: Reading, cache: Path | None) -> Dataset:
    """Return `dataset` with the class order, image size and fold that `reading` requests.

    Raises:
        InputError: If `dataset` consists of arrays and `reading` has an option for files.
    """
    if not dataset.from_files:
        reading.check_unset(FILE_OPTIONS, f"files, but {dataset.name} consists of arrays")
    if reading.class_order:
        dataset = _reorder_classes(dataset, reading.class_order)
    dataset = _resize_images(dataset, reading, cache)
    if reading.fold is None:
        return dataset
    table = dataset.tabulate_samples()
    splits, generated = split_samples(dataset.name, table.labels, table.metadata, None, reading)
    return replace(dataset.resplit(get_split_indices(splits)), generated_splits=generated)


def record_metadata(dataset: Dataset) -> Dataset:
    """Return `dataset` with its fingerprints stored, so that copies of it keep them."""
    return replace(dataset, metadata={name: dataset.get_metadata(name) for name in dataset.splits})


def _reorder_classes(dataset: Dataset, class_order: tuple[str, ...]) -> Dataset:
    order = apply_class_order(dataset.class_names, class_order)
    new_labels = np.argsort(order)
    splits = {
        name: Split(images, labels[:, order] if labels.ndim == 2 else new_labels[labels])
        for name, (images, labels) in dataset.splits.items()
    }
    class_names = tuple(dataset.class_names[index] for index in order)
    return replace(dataset, splits=splits, class_names=class_names, has_class_names=True)


def _resize_images(dataset: Dataset, reading: Reading, cache: Path | None) -> Dataset:
    *current_size, channel_count = dataset.input_shape
    size = reading.resolve_image_size(len(current_size), current_size)
    if size == tuple(current_size):
        return dataset
    splits = {}
    for name, (images, labels) in dataset.splits.items():
        dtype = np.uint8 if images.dtype == np.uint8 else np.float32
        resized = allocate_array((len(images), *size, channel_count), dtype, cache)
        for index in range(len(images)):
            resized[index] = resize_image(images[index], size)
        splits[name] = Split(resized, labels)
    return replace(record_metadata(dataset), splits=splits)
