"""Infer a model's input format from its training files, and check that the files are consistent."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_fanl.datasets.dataset import Reading
from keras_fanl_runtime.arrays import is_gray_rgb
from keras_fanl_runtime.compatibility import MAX_CHANNELS
from keras_fanl_runtime.decoding import FORMAT_1_RULE, DecodedImage
from keras_fanl_runtime.decoding.dicom_modalities import (
    ANNOTATION_MODALITIES,
    are_modalities_compatible,
)
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import UINT8_RANGE, InputFormat

logger = logging.getLogger("keras_fanl")
MAX_DEFAULT_SIZE = {1: 4096, 2: 128, 3: 64}  # The longest side, by spatial rank
MIN_FULL_SIZE, BACKBONE_SIZE = 64, 224  # Sides of a square of equal area
MAX_STRETCH = 2
MODALITY_BY_DICOM_CODE = {"CT": "ct", "MR": "mri"}
MAX_DARK_FRACTION = 0.05  # Of 16-bit files that may be outliers rather than another bit depth


class FileDescription(NamedTuple):
    """The properties of a file that determine the input format."""

    shape: tuple[int, ...]  # With one channel if grayscale is stored as RGB
    max_value: float | None
    dicom_modality: str | None


class Sample(NamedTuple):
    """The metadata of a decoded file."""

    path: str
    fingerprint: str
    patient_id: str | None
    dicom_modality: str | None
    peak_16_bit: int | None


def describe_image(decoded: DecodedImage) -> FileDescription:
    """Return the properties of `decoded` that `infer_input_format` uses."""
    values = decoded.values
    if values.ndim <= 1 or values.shape[-1] > MAX_CHANNELS:
        values = values[..., None]
    shape = (*values.shape[:-1], 1) if is_gray_rgb(values) else values.shape
    return FileDescription(shape, decoded.max_value, decoded.dicom_modality)


def infer_input_format(
    descriptions: list[FileDescription], reading: Reading, rule: str
) -> tuple[InputFormat, str | None]:
    """Infer the format in which to read a dataset from a subset of its files.

    Returns:
        The format, to be completed by `complete_input_format` and `InputFormat.fit_range`, and
        the augmentation modality, if it is known.
    """
    if not descriptions:  # Decoding reports the cause for each file.
        return InputFormat((1, 1, 1), rule=rule), None
    annotation_modality = None
    if rule != FORMAT_1_RULE:
        images = [file for file in descriptions if file.dicom_modality not in ANNOTATION_MODALITIES]
        annotation_modality = None if images else descriptions[0].dicom_modality
        descriptions = images or descriptions
    shapes, max_values, dicom_modalities = zip(*descriptions, strict=True)
    dicom_modality = Counter(dicom_modalities).most_common(1)[0][0]
    modality = reading.modality or MODALITY_BY_DICOM_CODE.get(dicom_modality)
    measured_count = max_values.count(None)
    has_mr_files = "MR" in dicom_modalities and rule != FORMAT_1_RULE
    if has_mr_files and dicom_modality == "MR" and measured_count:
        units = "z-score"  # It also harmonizes 8-bit MR files with the others.
    elif measured_count > len(max_values) / 2:
        is_mr = modality == "mri" or (has_mr_files and dicom_modality is None)
        units = "z-score" if is_mr else "measured"
    else:
        units = "display"
    is_8_bit = rule == FORMAT_1_RULE and set(max_values) == {255}
    input_format = InputFormat(
        _infer_shape(shapes, reading),
        units,
        seen_range=UINT8_RANGE if is_8_bit else None,
        rule=rule,
        dicom_modality=annotation_modality,
        min_16_bit_peak=0,
    )
    return input_format, modality


def complete_input_format(
    input_format: InputFormat, samples: list[Sample], reading: Reading
) -> InputFormat:
    """Return `input_format` with the modality and the bit depth of all training `samples`.

    Raises:
        InputError: If the values of some samples are not comparable with those of the others.
    """
    if input_format.rule == FORMAT_1_RULE:
        return input_format
    return replace(
        input_format,
        dicom_modality=_infer_dicom_modality(samples, input_format.units, reading.modality),
        min_16_bit_peak=_infer_min_16_bit_peak(samples) if input_format.units == "display" else 0,
    )


def is_full_size_image(shape: Sequence[float]) -> bool:
    """Return whether `shape` is that of a 2D grayscale or RGB image of 64×64 pixels or more."""
    return len(shape) == 3 and shape[-1] in (1, 3) and shape[0] * shape[1] >= MIN_FULL_SIZE**2


def _infer_shape(shapes: Sequence[tuple[int, ...]], reading: Reading) -> tuple[int, ...]:
    """Return the median size of the most common rank, with the largest channel count."""
    rank = Counter(map(len, shapes)).most_common(1)[0][0]
    table = np.array([shape for shape in shapes if len(shape) == rank])
    if rank - 1 not in MAX_DEFAULT_SIZE or not table.all(axis=1).any():
        raise InputError(
            "Expected non-empty arrays with 1 to 3 spatial axes. "
            f"Received: shape={tuple(table[0].tolist())}"
        )
    sizes = np.median(table[:, :-1], axis=0)
    channel_count = int(table[:, -1].max())
    if reading.for_backbone and is_full_size_image((*sizes, channel_count)):
        side = np.sqrt(sizes.prod())
        is_nearly_square = sizes.max() <= MAX_STRETCH * sizes.min()  # Squares allow quarter turns.
        sizes = (np.full(2, side) if is_nearly_square else sizes) * min(BACKBONE_SIZE / side, 1)
    else:
        sizes = sizes * min(MAX_DEFAULT_SIZE[rank - 1] / sizes.max(), 1)
    image_size = reading.resolve_image_size(rank - 1, np.maximum(sizes.round(), 1))
    shape = (*image_size, channel_count)
    smallest, largest = _format_shape(table.min(0)[:-1]), _format_shape(table.max(0)[:-1])
    span = smallest if smallest == largest else f"{smallest} to {largest}"
    logger.info(
        "Image size: %s in %d sampled files, read as %s.", span, len(shapes), _format_shape(shape)
    )
    return shape


def _format_shape(shape: Sequence[int] | np.ndarray) -> str:
    return "×".join(map(str, shape))


def _infer_dicom_modality(samples: list[Sample], units: str, modality: str | None) -> str | None:
    counts = Counter(sample.dicom_modality for sample in samples if sample.dicom_modality)
    if not counts:
        code_by_modality = {name: code for code, name in MODALITY_BY_DICOM_CODE.items()}
        return None if units == "display" else code_by_modality.get(modality or "")
    majority = counts.most_common(1)[0][0]
    others = [s for s in samples if not are_modalities_compatible(majority, s.dicom_modality)]
    if not others:
        return majority
    if units == "display" or (units == "z-score" and modality == "mri"):
        return None
    raise InputError(
        f"Most DICOM files are {majority}, but {len(others):,} have another modality, such as "
        f"{others[0].path} ({others[0].dicom_modality}). Train one model for each modality, or "
        "standardize each image with `modality='mri'` (--modality mri)."
    )


def _infer_min_16_bit_peak(samples: list[Sample]) -> int:
    """Return `InputFormat.min_16_bit_peak`, or raise if effective bit depths are mixed.

    Exporters often store 10- to 14-bit values unscaled in 16-bit files. Such a file cannot be
    told from a dark one, but a group of them is separated from the other files by a gap.
    """
    peaks = np.array([sample.peak_16_bit or 0 for sample in samples])
    if not peaks.any():
        return InputFormat.min_16_bit_peak
    is_12_bit = (peaks > 0) & (peaks < 2**12)
    other_paths = [sample.path for sample in samples if sample.peak_16_bit is None]
    if peaks.max() < 2**14:
        is_suspect = peaks > 0
    else:
        has_gap = not np.any((peaks >= 2**12) & (peaks < 2**14))
        is_group = is_12_bit.sum() > MAX_DARK_FRACTION * len(samples)
        is_suspect = is_12_bit & has_gap & is_group
        other_paths = [samples[peaks.argmax()].path]
    if is_suspect.any() and other_paths:
        suspect = samples[np.where(is_suspect, peaks, 0).argmax()]
        raise InputError(
            f"The files mix bit depths: {is_suspect.sum():,} 16-bit files, such as {suspect.path}, "
            f"have values only up to {suspect.peak_16_bit}, and would be much darker than "
            f"{other_paths[0]}. Scale them to 0–65535, or save all files with one bit depth."
        )
    return 0 if is_12_bit.any() else 2**12
