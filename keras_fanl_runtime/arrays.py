"""Process image arrays, including those larger than memory, and fingerprint their samples."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

type Images = Any  # An array of shape (N, *spatial, C), or `LazyRows` of one.
IN_MEMORY_BYTES = 2**30  # Larger arrays are memory-mapped.
CHUNK_VALUE_COUNT = 2**22
PROBE_SIZE = 16  # Entries of the first axis that are tested before a whole array is.


class LazyRows:
    """A view of `array[index]` that reads rows only when it is indexed.

    Args:
        array: An array of shape (N, ...), usually memory-mapped.
        index: Integer row indices of shape (M,).
    """

    def __init__(self, array: Images, index: np.ndarray) -> None:
        self.array = array
        self.index = index
        self.shape = (len(index), *array.shape[1:])
        self.dtype = array.dtype
        self.ndim = array.ndim

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.array[self.index[key]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def select_rows(images: Images, index: np.ndarray) -> Images:
    """Return `images[index]`: a copy up to `IN_MEMORY_BYTES / 8`, and `LazyRows` above that."""
    byte_count = len(index) * math.prod(images.shape[1:]) * images.dtype.itemsize
    return images[index] if byte_count <= IN_MEMORY_BYTES // 8 else LazyRows(images, index)


def iter_chunks(images: Images) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `images` with about `CHUNK_VALUE_COUNT` values each."""
    values_per_row = max(math.prod(images.shape[1:]), 1)
    row_count = max(CHUNK_VALUE_COUNT // values_per_row, 1)
    for start in range(0, len(images), row_count):
        yield images[start : start + row_count]


def compute_value_range(images: Images) -> tuple[float, float]:
    """Return the minimum and maximum of `images`. Both are NaN if any value is NaN."""
    extrema = np.array([(chunk.min(), chunk.max()) for chunk in iter_chunks(images)], float)
    return float(extrema.min()), float(extrema.max())


def is_gray_rgb(values: np.ndarray) -> bool:
    """Return whether `values` of shape (*spatial, C) has three identical channels."""
    if values.ndim < 2 or values.shape[-1] != 3:
        return False
    return all(
        np.array_equal(part[..., 0], part[..., channel])
        for part in (_select_probe(values), values)
        for channel in (1, 2)
    )


def fingerprint_image(values: np.ndarray) -> str:
    """Hash one sample's decoded content, before any preprocessing.

    The hash does not depend on the dtype, the memory layout, a trailing channel axis of size 1,
    or on whether grayscale is stored as RGB. Floats are compared at float32 precision.

    Args:
        values: An array of shape (*spatial, C) or (*spatial,).

    Returns:
        16 hexadecimal digits.
    """
    while (values.ndim > 1 and values.shape[-1] == 1) or is_gray_rgb(values):
        values = values[..., 0]
    values = _cast_to_canonical_dtype(values)
    digest = hashlib.sha256(f"{values.dtype.str}{values.shape}".encode())
    digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()[:16]


def compute_fingerprints(images: Images) -> list[str]:
    """Return the hash that run format 1 stores for each preprocessed image in `images`."""
    return [
        hashlib.blake2b(image.tobytes(), digest_size=8).hexdigest()
        for chunk in iter_chunks(images)
        for image in chunk.astype("float32")
    ]


def _select_probe(values: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows, on which a test of all values usually fails early."""
    return values[:: max(len(values) // PROBE_SIZE, 1)]


def _cast_to_canonical_dtype(values: np.ndarray) -> np.ndarray:
    """Cast to the first of uint8, uint16 and int16 that is lossless, or else to float32."""
    if values.dtype.kind == "f":
        values = values.astype("float32", copy=False)
    for dtype in "u1", "<u2", "<i2":
        if values.dtype == dtype:
            return values
        with np.errstate(invalid="ignore"):
            probe = _select_probe(values)
            if np.array_equal(probe.astype(dtype), probe):
                integers = values.astype(dtype)
                if np.array_equal(integers, values):
                    return integers
    return values.astype("<f4", copy=False) + np.float32(0)  # Adding 0 turns -0.0 into 0.0.
