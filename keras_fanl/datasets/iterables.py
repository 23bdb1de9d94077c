"""Read the batches of a `tf.data.Dataset`, a `PyDataset` or a torch `DataLoader` into arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_fanl.datasets.arrays import from_arrays
from keras_fanl.datasets.dataset import Dataset
from keras_fanl.datasets.splitting import SPLITS
from keras_fanl_runtime.errors import InputError

MAX_BYTES = 16 * 2**30
TF_INFINITE_CARDINALITY = -1


def from_iterables(splits: Sequence[Any], class_names: Sequence[str] | None = None) -> Dataset:
    """Create a dataset from `(train, val)` or `(train, val, test)`.

    Args:
        splits: For each split, an `(images, labels)` pair of arrays, or a finite iterable of such
            batches, which is read into memory once. Sample weights are ignored.
        class_names: As in `from_arrays`. By default, the classes of all splits are numbered.

    Raises:
        InputError: If a split is infinite, unbatched, larger than `MAX_BYTES` or invalid.
    """
    if not 2 <= len(splits) <= len(SPLITS):
        raise InputError(
            f"`data` must be (train, val) or (train, val, test). Received: {len(splits)} items"
        )
    pairs = [_read_split(name, split) for name, split in zip(SPLITS, splits, strict=False)]
    if class_names is not None or np.shape(pairs[0][1])[1:] not in ((), (1,)):
        return from_arrays(*pairs, class_names=class_names)
    class_count = max(2, *(int(np.max(labels)) + 1 for _, labels in pairs))
    dataset = from_arrays(*pairs, class_names=list(map(str, range(class_count))))
    return replace(dataset, has_class_names=False)


def _read_split(name: str, split: Any) -> tuple[Any, Any]:
    if isinstance(split, tuple | list) and len(split) == 2 and not isinstance(split[1], tuple):
        return split[0], split[1]
    is_infinite_tf = (
        hasattr(split, "cardinality") and split.cardinality() == TF_INFINITE_CARDINALITY
    )
    if is_infinite_tf or getattr(split, "num_batches", 0) is None:
        raise InputError(f"`{name}` must be finite. Received: a dataset that repeats forever")
    image_batches, label_batches, byte_count = [], [], 0
    for batch in split:
        if not isinstance(batch, tuple | list) or len(batch) < 2 or not np.ndim(batch[1]):
            raise InputError(
                f"`{name}` must be an (images, labels) pair of arrays, or yield batches of that "
                f"form. Received: {type(split).__name__} of {type(batch).__name__} without a batch "
                "of labels"
            )
        images, labels = (
            np.asarray(x.cpu() if hasattr(x, "detach") else x).copy() for x in batch[:2]
        )
        image_batches.append(images)
        label_batches.append(labels)
        if (byte_count := byte_count + images.nbytes) > MAX_BYTES:
            raise InputError(f"`{name}` must fit in {MAX_BYTES >> 30} GiB. Pass a subset of it.")
    if not image_batches:
        raise InputError(f"`{name}` must have at least one batch. Received: an empty dataset")
    return np.concatenate(image_batches), np.concatenate(label_batches)
