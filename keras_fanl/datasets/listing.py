"""The files, labels, splits and patients that a directory or a manifest lists."""

import enum
from dataclasses import dataclass

import numpy as np

from keras_fanl.datasets.samples import Provenance


class HeaderPolicy(enum.Enum):
    """How DICOM `PatientID` values combine with the listed identifiers."""

    FALLBACK = enum.auto()  # They apply to the files without a listed identifier.
    MERGE = enum.auto()  # They also link listed groups, which may be studies or lesions.
    IGNORE = enum.auto()


@dataclass(frozen=True)
class Listing:
    """N image files before they are decoded.

    Attributes:
        paths: The path of each file.
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
        class_names: The name of each class, in label order.
        splits: Split indices of shape (N,), or `None` if no splits are given.
        patients: Each file's patient or group identifier, or `None`.
        header_policy: How DICOM headers complete `patients`.
        provenance: How the source was interpreted.
    """

    paths: list[str]
    labels: np.ndarray
    class_names: tuple[str, ...]
    splits: np.ndarray | None
    patients: list[str | None]
    header_policy: HeaderPolicy
    provenance: Provenance
