"""Seeded, stratified splits that never divide a group of samples."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.splits import SPLITS as SPLITS
from keras_fanl_runtime.listing.splits import TEST as TEST
from keras_fanl_runtime.listing.splits import TRAIN as TRAIN
from keras_fanl_runtime.listing.splits import VAL as VAL
from keras_fanl_runtime.listing.splits import find_leaks as find_leaks
from keras_fanl_runtime.listing.splits import link_groups as link_groups

SPLIT_FRACTIONS = (0.7, 0.15, 0.15)
FIBONACCI_HASH_MULTIPLIER = np.uint32(2654435761)


def assign_stratified_splits(
    labels: np.ndarray, groups: np.ndarray, fractions: Sequence[float], seed: int
) -> np.ndarray:
    """Return each sample's split index.

    Groups are assigned in descending size, each to the split that is furthest below its
    target counts of the group's classes.

    Args:
        labels: Class indices of shape (N,). Labels of shape (N, classes) are not stratified.
        groups: Group identifiers of shape (N,).
        fractions: The relative size of each split.
        seed: The seed that orders groups of equal size.

    Returns:
        Indices into `fractions`, of shape (N,).
    """
    groups = np.unique(groups, return_inverse=True)[1]
    labels = np.zeros(len(labels), int) if labels.ndim > 1 else labels
    group_class_counts = sparse.csr_array((np.ones(len(groups)), (groups, labels)))
    class_totals = np.bincount(labels)
    target_counts = np.outer(np.divide(fractions, sum(fractions)), class_totals)
    assigned_counts = np.zeros_like(target_counts)
    group_splits = np.zeros(group_class_counts.shape[0], int)
    order = np.random.default_rng(seed).permutation(len(group_splits))
    for group in order[np.argsort(-np.bincount(groups)[order], kind="stable")]:
        row = slice(*group_class_counts.indptr[group : group + 2])
        classes, counts = group_class_counts.indices[row], group_class_counts.data[row]
        current = assigned_counts[:, classes]
        # A split without a class has priority, so that a rare class reaches every split.
        priority = np.where(current == 0, 1e-3, 1)
        fill_ratios = (current + counts / 2) / target_counts[:, classes] * priority
        group_splits[group] = np.argmin(fill_ratios @ (counts / class_totals[classes]))
        assigned_counts[group_splits[group], classes] += counts
    return group_splits[groups]


def complete_splits(
    labels: np.ndarray, groups: np.ndarray, given_splits: np.ndarray | None, seed: int
) -> np.ndarray:
    """Return each sample's split index, generating the splits that `given_splits` lacks.

    All three splits are generated if `given_splits` is `None` or all `TRAIN`. Otherwise a
    missing validation split is taken from the training split. The other arguments are those of
    `assign_stratified_splits`.
    """
    if given_splits is None or (given_splits == TRAIN).all():
        return assign_stratified_splits(labels, groups, SPLIT_FRACTIONS, seed)
    splits = given_splits.copy()
    if VAL not in given_splits and TRAIN in given_splits:
        is_train = given_splits == TRAIN
        splits[is_train] = assign_stratified_splits(
            labels[is_train], groups[is_train], SPLIT_FRACTIONS[:2], seed
        )
    return splits


def assign_fold_splits(
    labels: np.ndarray, groups: np.ndarray, fold_number: int, fold_count: int, seed: int
) -> np.ndarray:
    """Return each sample's split index, with fold `fold_number` (from 1) as the test split.

    Raises:
        InputError: If there is no such fold, or there are fewer groups than folds.
    """
    group_count = len(np.unique(groups))
    if not 1 <= fold_number <= fold_count or not 2 <= fold_count <= group_count:
        raise InputError(
            f"`fold` must be (k, n) with 1 <= k <= n and 2 <= n <= {group_count}, the number of "
            f"groups. Received: fold=({fold_number}, {fold_count})"
        )
    is_test = assign_stratified_splits(labels, groups, [1] * fold_count, seed) == fold_number - 1
    return complete_splits(labels, groups, np.where(is_test, TEST, TRAIN), seed)


def generate_splits(
    labels: np.ndarray,
    groups: np.ndarray,
    given_splits: np.ndarray | None,
    fold: tuple[int, int] | None,
    seed: int,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Apply `assign_fold_splits` if `fold` is given, and otherwise `complete_splits`.

    Returns:
        Split indices of shape (N,), and the names of the splits whose members were chosen here.
    """
    if fold:
        return assign_fold_splits(labels, groups, *fold, seed), SPLITS
    splits = complete_splits(labels, groups, given_splits, seed)
    if given_splits is None or (given_splits == TRAIN).all():
        return splits, SPLITS
    if VAL not in given_splits and TRAIN in given_splits:
        return splits, (SPLITS[TRAIN], SPLITS[VAL])
    return splits, ()


def get_split_indices(splits: np.ndarray) -> dict[str, np.ndarray]:
    """Return the sample indices of each split that occurs in `splits`, by split name."""
    indices = {name: np.flatnonzero(splits == index) for index, name in enumerate(SPLITS)}
    return {name: index for name, index in indices.items() if len(index)}


def split_validation_indices(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divide the validation split into a fitting set and a hold-out set.

    Format-1 runs depend on this split, so it uses a fixed hash instead of a random generator.

    Args:
        groups: Group identifiers of shape (N,). A group is divided only if it is the only one.

    Returns:
        The indices of the fitting set, and those of the hold-out set.
    """
    has_several_groups = len(set(groups)) > 1
    if has_several_groups:
        groups = np.unique(groups, return_inverse=True)[1]
    else:
        groups = np.arange(len(groups))
    order = np.argsort(np.arange(groups.max() + 1, dtype=np.uint32) * FIBONACCI_HASH_MULTIPLIER)
    is_fitted = np.isin(groups, order[: len(order) // 2])
    return np.flatnonzero(is_fitted), np.flatnonzero(~is_fitted)
