"""A lazy concatenation of image arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fanl_runtime.arrays import Images


class ConcatenatedRows:
    """`np.concatenate(parts)`, read only when it is indexed along the first axis."""

    def __init__(self, parts: Sequence[Images]) -> None:
        self.parts = parts
        self.offsets = np.cumsum([0, *map(len, parts)])
        self.shape = (int(self.offsets[-1]), *parts[0].shape[1:])
        self.ndim = len(self.shape)
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __getitem__(self, index: Any) -> np.ndarray:
        """Return the rows at a non-negative integer, or at an array of them."""
        flat_index = np.ravel(index)
        part_indices = np.searchsorted(self.offsets, flat_index, side="right") - 1
        rows = np.empty((len(flat_index), *self.shape[1:]), self.dtype)
        for part_index in np.unique(part_indices):
            is_in_part = part_indices == part_index
            local_index = flat_index[is_in_part] - self.offsets[part_index]
            rows[is_in_part] = self.parts[part_index][local_index]
        return rows.reshape(*np.shape(index), *self.shape[1:])
