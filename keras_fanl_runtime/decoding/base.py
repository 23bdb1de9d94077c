"""The result type, reading rules and size limits that all readers share."""

import importlib
import math
import os
from typing import Any, NamedTuple

import numpy as np

from keras_fanl_runtime.errors import InputError

# A reading rule names one mapping from files to values. A run stores the rule that it was trained
# with, so a change to the values of any readable file requires a new rule.
FORMAT_1_RULE = "format-1"
CURRENT_RULE = "format-2"
RULES = (FORMAT_1_RULE, CURRENT_RULE)

MAX_PIXELS = 80_000_000
MAX_VOXELS = 4 * 512**3


class NoImageError(InputError):
    """A valid file is not a sample, such as a DICOM structured report."""


class SkippedFile(NamedTuple):
    """A file that is not read, and the reason."""

    path: str
    reason: str


class DecodedImage(NamedTuple):
    """The content of an image file.

    Attributes:
        values: Shape (*spatial, C). An `.npy` array keeps its saved shape.
        stored_values: The pixels before any intensity transform, which identify the sample.
            They are the same under every reading rule.
        max_value: The value that displays as white, or `None` if `values` are measurements.
        dicom_modality: The DICOM Modality code, such as `"CT"`.
        patient_id: The DICOM PatientID. It must not be logged or saved.
        skipped: The files of a series directory that are not part of the volume.
    """

    values: np.ndarray
    stored_values: np.ndarray
    max_value: float | None
    dicom_modality: str | None = None
    patient_id: str | None = None
    skipped: tuple[SkippedFile, ...] = ()


def check_pixel_count(shape: tuple[int, ...], limit: int) -> None:
    """Raise `InputError` if an array of `shape` has more than `limit` elements."""
    if math.prod(shape) > limit:
        raise InputError(f"the image has more than {limit:,} pixels. Downsample or tile it.")


def composite_on_white(values: np.ndarray, max_value: int) -> np.ndarray:
    """Blend `values` of shape (*spatial, C + 1), whose last channel is alpha, with white."""
    alpha = values[..., -1:] / max_value
    return values[..., :-1] * alpha + max_value * (1 - alpha)


def list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` sorted by name, without hidden ones and `__MACOSX`."""
    with os.scandir(directory) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: entry.name)


def import_optional(module_name: str, feature: str) -> Any:
    """Import a module of the `medical` extra, or raise `InputError` that names `feature`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{feature} requires {module_name}: pip install 'keras-fanl[medical]'"
        ) from error
