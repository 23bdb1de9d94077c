"""Check that a decoded file is of the type that a model's input format describes."""

from dataclasses import replace

import numpy as np

from keras_fanl_runtime.decoding import FORMAT_1_RULE, DecodedImage, NoImageError
from keras_fanl_runtime.decoding.dicom_modalities import (
    ANNOTATION_MODALITIES,
    are_modalities_compatible,
)
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import UINT8_RANGE, InputFormat

MAX_CHANNELS = 4  # A longer last axis of an array is spatial.
MAX_UINT16 = 2**16 - 1


def check_compatibility(decoded: DecodedImage, format: InputFormat) -> None:
    """Check the rank, modality, units and bit depth of `decoded` against `format`.

    Raises:
        NoImageError: If `decoded` annotates another image.
        InputError: If no conversion would give it the meaning of the model's training data.
    """
    modality = decoded.dicom_modality
    is_annotation = modality in ANNOTATION_MODALITIES and modality != format.dicom_modality
    if is_annotation and format.rule != FORMAT_1_RULE:
        raise NoImageError(f"a DICOM annotation ({modality})")
    _check_shape(decoded, format)
    _check_modality(modality, format)
    _check_units(decoded, format)
    _check_bit_depth(decoded, format)


def add_channel_axis(values: np.ndarray, rank: int) -> np.ndarray:
    """Append a channel axis if `values` has `rank - 1` axes, all of them spatial."""
    is_spatial = values.ndim == rank - 1 and values.shape[-1] > MAX_CHANNELS
    return values[..., None] if is_spatial else values


def get_16_bit_peak(decoded: DecodedImage) -> int | None:
    """Return the maximum stored value of a 16-bit display image, or `None` for other images."""
    return int(decoded.stored_values.max()) if decoded.max_value == MAX_UINT16 else None


def _check_shape(decoded: DecodedImage, format: InputFormat) -> None:
    shape = add_channel_axis(decoded.values, len(format.shape)).shape
    is_convertible = len(shape) == len(format.shape) and (
        shape[-1] == format.shape[-1] or {shape[-1], format.shape[-1]} == {1, 3}
    )
    if not is_convertible:
        is_slice = len(format.shape) == 4 and len(shape) == 3 and decoded.dicom_modality
        hint = ". Pass the directory of the DICOM series instead of a slice." if is_slice else ""
        raise InputError(
            f"the model expects inputs of shape {format.shape}. Received: shape={shape}{hint}"
        )


def _check_modality(modality: str | None, format: InputFormat) -> None:
    if not are_modalities_compatible(format.dicom_modality, modality):
        raise InputError(
            f"the file's modality is {modality}, but the model expects {format.dicom_modality}."
        )
    if modality == "MR" and format.units == "measured" and format.rule != FORMAT_1_RULE:
        raise InputError(
            "the file's modality is MR, which has no physical unit, but the model expects "
            "measured values such as Hounsfield units."
        )


def _check_units(decoded: DecodedImage, format: InputFormat) -> None:
    if format.units == "measured" and decoded.max_value == 255:
        raise InputError("the file is an 8-bit image, but the model expects measured values.")
    if format.units != "display" or decoded.max_value is not None:
        return
    if decoded.dicom_modality:
        raise InputError(
            f"the file contains {decoded.dicom_modality} values, but the model expects display "
            "values from 0 to 255."
        )
    if format.seen_range is None and format.rule != FORMAT_1_RULE:
        # A training file without a display range, among files that have one
        values = add_channel_axis(decoded.values, len(format.shape))
        replace(format, shape=values.shape, seen_range=UINT8_RANGE).validate_batch(values[None])


def _check_bit_depth(decoded: DecodedImage, format: InputFormat) -> None:
    if format.units != "display" or decoded.max_value != MAX_UINT16:
        return
    if format.rule == FORMAT_1_RULE:
        min_peak = 2**12 if format.seen_range == UINT8_RANGE else 0
        peak = decoded.values.max() if min_peak else 0
    else:
        min_peak = format.min_16_bit_peak
        peak = get_16_bit_peak(decoded) if min_peak else 0
    if 0 < peak < min_peak:
        raise InputError(
            f"the file is 16-bit but its maximum is {peak:.0f}, so its effective bit depth is "
            "unknown. The model expects images that are scaled to their full range."
        )
