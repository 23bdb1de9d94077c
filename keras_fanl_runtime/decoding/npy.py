"""Read NumPy `.npy` files."""

import numpy as np

from keras_fanl_runtime.decoding.base import MAX_VOXELS, DecodedImage, check_pixel_count

SUFFIXES = (".npy",)


def read_npy(path: str, rule: str) -> DecodedImage:
    """Memory-map an array, which never unpickles. Only uint8 arrays have a display range."""
    values = np.lib.format.open_memmap(path, mode="r")
    check_pixel_count(values.shape, MAX_VOXELS)
    return DecodedImage(values, values, 255 if values.dtype == np.uint8 else None)
