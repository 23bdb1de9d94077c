"""Decode an image file, with one reader for each file format.

To add a format, write a module with `SUFFIXES` and a function `(path, rule) -> DecodedImage`,
and add the pair to `READERS`.
"""

import os
from collections.abc import Callable

from keras_fanl_runtime.decoding import dicom, nifti, npy, raster
from keras_fanl_runtime.decoding.base import (
    CURRENT_RULE,
    FORMAT_1_RULE,
    RULES,
    DecodedImage,
    NoImageError,
)

__all__ = [
    "CURRENT_RULE",
    "FORMAT_1_RULE",
    "FORMAT_1_SUFFIXES",
    "READERS",
    "RULES",
    "SUFFIXES",
    "DecodedImage",
    "NoImageError",
    "decode_file",
]

READERS: dict[tuple[str, ...], Callable[[str, str], DecodedImage]] = {
    raster.SUFFIXES: raster.read_raster,
    dicom.SUFFIXES: dicom.read_dicom,
    nifti.SUFFIXES: nifti.read_nifti,
    npy.SUFFIXES: npy.read_npy,
}
SUFFIXES = tuple(suffix for suffixes in READERS for suffix in suffixes)
FORMAT_1_SUFFIXES = (*raster.FORMAT_1_SUFFIXES, *dicom.SUFFIXES, *nifti.SUFFIXES, *npy.SUFFIXES)


def decode_file(path: str, rule: str = CURRENT_RULE) -> DecodedImage:
    """Decode `path` with the reader for its suffix, or by its content if the suffix is unknown.

    Args:
        path: An image file, or a directory of DICOM slices.
        rule: The reading rule, one of `RULES`.

    Returns:
        The image at its own size, in its display orientation.

    Raises:
        NoImageError: If the file is valid but is not an image.
        InputError: If the content is not supported. Decoders also raise their own exceptions,
            which `loading.wrap_read_errors` converts.
    """
    if os.path.isdir(path):
        return dicom.read_series(path)
    name = path.lower()
    for suffixes, read_file in READERS.items():
        if name.endswith(suffixes):
            return read_file(path, rule)
    read_file = dicom.read_dicom if dicom.is_dicom(path) else raster.read_raster
    return read_file(path, rule)
