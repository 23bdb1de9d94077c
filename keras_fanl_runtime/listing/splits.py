"""The names of the splits, and the groups of samples that must stay in one of them."""

from collections.abc import Hashable, Sequence

import numpy as np

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)


def link_groups(*keys: Sequence[Hashable | None] | np.ndarray) -> np.ndarray:
    """Return the connected components of samples that share a value of any key.

    Args:
        *keys: Sequences with one value for each of N samples. `None` links nothing.

    Returns:
        Group indices of shape (N,), numbered in order of first occurrence.
    """
    from scipy import sparse  # Prediction rarely needs it, and the import is slow.

    sample_count, edges = len(keys[0]), []
    for values in keys:
        first_indices: dict[Hashable, int] = {}
        for index, value in enumerate(values):
            if value is not None:
                edges.append((index, first_indices.setdefault(value, index)))
    rows, columns = np.array(edges, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(edges)), (rows, columns)), (sample_count, sample_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def find_leaks(groups: np.ndarray, splits: np.ndarray) -> list[tuple[int, int]]:
    """Return two sample indices in different splits for each group that spans splits.

    Args:
        groups: Consecutive group indices of shape (N,), as `link_groups` returns them.
        splits: Split indices of shape (N,).
    """
    first_indices = np.unique(groups, return_index=True)[1][groups]
    mismatches = np.flatnonzero(splits != splits[first_indices])
    return list({int(first_indices[index]): int(index) for index in mismatches}.items())
