"""The paper's 30k subset of PathMNIST."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_fanl.datasets.dataset import Dataset
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import read_npz

SUBSET_NAME = "pathmnist_30k"
SUBSET_SIZES = {"train": 21_000, "val": 4_500}


def make_subset(dataset: Dataset, index_path: Path | None, seed: int) -> Dataset:
    """Draw `train` and `val` from the training split of `dataset`, and keep its test split.

    Args:
        dataset: The full dataset.
        index_path: An `.npz` file with the indices `train` and `val`, or `None` for a
            class-balanced random sample.
        seed: The seed of that sample.

    Raises:
        InputError: If the indices are out of range, or the two sets overlap.
    """
    train = dataset.split("train")
    if index_path:
        indices = _read_indices(index_path, len(train.labels))
    else:
        indices = _sample_balanced_indices(train.labels, seed)
    splits = dataset.splits | {name: train.take(index) for name, index in indices.items()}
    metadata = {name: part for name, part in dataset.metadata.items() if name not in indices}
    source = f"{SUBSET_NAME}:{index_path}" if index_path else SUBSET_NAME
    return replace(dataset, name=SUBSET_NAME, splits=splits, source=source, metadata=metadata)


def _sample_balanced_indices(labels: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Interleave the shuffled classes, so that every contiguous range is balanced."""
    rng = np.random.default_rng(seed)
    classes = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    min_count = min(map(len, classes))
    order = np.stack([members[:min_count] for members in classes], axis=1).ravel()
    ranges = np.split(order, np.cumsum(list(SUBSET_SIZES.values())))
    return dict(zip(SUBSET_SIZES, map(np.sort, ranges), strict=False))


def _read_indices(path: Path, sample_count: int) -> dict[str, np.ndarray]:
    arrays = {key.removeprefix(f"{SUBSET_NAME}."): array for key, array in read_npz(path).items()}
    for name in SUBSET_SIZES:
        index = arrays.get(name, np.empty(0))
        is_integer_vector = index.ndim == 1 and index.dtype.kind in "iu"
        if not is_integer_vector or not np.isin(index, range(sample_count)).all():
            raise InputError(
                f"{path} must have `{name}`, a vector of indices from 0 to {sample_count - 1}."
            )
    if overlap_count := len(np.intersect1d(arrays["train"], arrays["val"])):
        raise InputError(f"{path} has {overlap_count:,} indices in both `train` and `val`.")
    return {name: arrays[name] for name in SUBSET_SIZES}
