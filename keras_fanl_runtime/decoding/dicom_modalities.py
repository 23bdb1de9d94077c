"""Classify DICOM Modality codes (PS3.3 C.7.3.1.1.1)."""

from typing import Any

MEASURED_MODALITIES = ("CT", "MR", "PT", "NM", "RTDOSE")  # Values are physical quantities.
ANNOTATION_MODALITIES = ("SEG", "RTDOSE")  # Pixel data that describes another image
# Sites use the codes within a group interchangeably, so one model accepts all of them.
MODALITY_GROUPS = (
    ("CR", "DX", "RG", "MG", "XA", "RF", "PX", "IO", "RTIMAGE"),
    ("XC", "ES", "OP", "GM", "SM", "DMS"),
    ("US", "IVUS"),
    ("OPT", "OCT", "IVOCT"),
    ("SEG",),
    *((code,) for code in MEASURED_MODALITIES),
)
_GROUP_BY_CODE = {code: group for group in MODALITY_GROUPS for code in group}


def get_modality(dataset: Any) -> str | None:
    """Return the Modality code of a pydicom `dataset`, or `None` unless it is in a group."""
    code = str(dataset.get("Modality") or "").strip().upper()
    return code if code in _GROUP_BY_CODE else None


def are_modalities_compatible(first: str | None, second: str | None) -> bool:
    """Return whether two Modality codes are in one group, or either is `None`."""
    return first is None or second is None or second in _GROUP_BY_CODE.get(first, (first,))
