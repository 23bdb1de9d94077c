"""Describe a model's input, and validate arrays against that description."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_fanl_runtime.arrays import (
    CHUNK_VALUE_COUNT,
    Images,
    LazyRows,
    compute_value_range,
    iter_chunks,
)
from keras_fanl_runtime.decoding import CURRENT_RULE, FORMAT_1_RULE, RULES
from keras_fanl_runtime.errors import InputError, check_choice

UINT8_RANGE = (0.0, 255.0)
LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
UNITS = ("display", "measured", "z-score", "raw")


@dataclass(frozen=True)
class InputFormat:
    """The shape and the intensity convention of a model's input.

    Attributes:
        shape: (*spatial, C).
        units: `"display"` is 0–255 for any bit depth. `"measured"` is a file's physical values,
            such as Hounsfield units, and `"z-score"` is those standardized per image. `"raw"` is
            an array's unchanged values.
        pixel_range: The values that the model maps to −1 and 1. It clips values outside them.
        seen_range: The minimum and maximum in the training split, or `None` before `fit_range`.
        rule: The rule by which files are read, one of `decoding.RULES`.
        dicom_modality: The DICOM Modality code of the training files, if they share one.
        min_16_bit_peak: A 16-bit file whose maximum is below this value is rejected, because
            its effective bit depth probably differs from that of the training files.
    """

    shape: tuple[int, ...]
    units: str = "display"
    pixel_range: tuple[float, float] = UINT8_RANGE
    seen_range: tuple[float, float] | None = UINT8_RANGE
    rule: str = CURRENT_RULE
    dicom_modality: str | None = None
    min_16_bit_peak: int = 2**14

    @classmethod
    def fit(cls, images: Images, units: str) -> InputFormat:
        """Return the format of the training `images`, of shape (N, *spatial, C), in `units`."""
        return cls(tuple(images.shape[1:]), units).fit_range(images)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> InputFormat:
        """Return the format in `record`. Without a `reading_rule` key, the rule is format 1.

        Raises:
            InputError: If the reading rule or the units are unknown to this version.
        """
        rule = record.get("reading_rule", FORMAT_1_RULE)
        check_choice("reading_rule", rule, RULES)
        check_choice("units", record["units"], UNITS)
        seen_range = record["seen_range"]
        return cls(
            shape=tuple(record["input_shape"]),
            units=record["units"],
            pixel_range=tuple(record["pixel_range"]),
            seen_range=None if seen_range is None else tuple(seen_range),
            rule=rule,
            dicom_modality=record.get("dicom_modality"),
            min_16_bit_peak=record.get("min_16_bit_peak", cls.min_16_bit_peak),
        )

    def to_record(self) -> dict[str, Any]:
        """Return the JSON-serializable entries of `run.json` that `from_record` reads."""
        return {
            "input_shape": list(self.shape),
            "units": self.units,
            "pixel_range": list(self.pixel_range),
            "seen_range": None if self.seen_range is None else list(self.seen_range),
            "reading_rule": self.rule,
            "dicom_modality": self.dicom_modality,
            "min_16_bit_peak": self.min_16_bit_peak,
        }

    def fit_range(self, images: Images) -> InputFormat:
        """Return a copy whose `pixel_range` and `seen_range` are fitted to `images`.

        Args:
            images: The training split, of shape (N, *spatial, C), in `self.units`.

        Raises:
            InputError: If all pixels are equal.
        """
        first_value = images[0].flat[0]
        if all(chunk.min() == chunk.max() == first_value for chunk in iter_chunks(images)):
            raise InputError(f"The training images are constant: every pixel is {first_value:g}.")
        full_range_format = replace(self, pixel_range=UINT8_RANGE, seen_range=UINT8_RANGE)
        if self.units == "display" and images.dtype == np.uint8:
            return full_range_format
        pixel_range = seen_range = compute_value_range(images)
        # Display values keep their own range if they use a small part of 0–255, as 12-bit values
        # in a 16-bit file do: at its low end, or elsewhere if they are signed or inverted.
        is_dark = seen_range[1] <= 127
        is_narrow = seen_range[1] - seen_range[0] < 64 and self.rule != FORMAT_1_RULE
        if self.units == "display" and not (is_dark or is_narrow):
            return full_range_format
        if self.units in ("measured", "z-score"):
            low, high = _estimate_percentile_range(images)
            if low < high:
                pixel_range = (low, high)
        return replace(self, pixel_range=pixel_range, seen_range=seen_range)

    def validate_batch(self, images: Images) -> Images:
        """Check a batch against this format.

        Args:
            images: Shape (N, *spatial, C). The channel axis is optional if C is 1.

        Returns:
            The batch, of shape (N, *self.shape). An in-memory batch is standardized if `units`
            is `"z-score"`.

        Raises:
            InputError: If the shape differs, or if values are non-finite or far outside
                `seen_range`.
        """
        images = images if isinstance(images, LazyRows) else np.asarray(images)
        if images.shape[1:] == self.shape[:-1] and self.shape[-1] == 1:
            images = images[..., None]
        if images.shape[1:] != self.shape:
            raise InputError(
                f"the model expects inputs of shape {self.shape}. "
                f"Received: shape={images.shape[1:]}"
            )
        check_finite(images, "the images")
        if self.units == "z-score":
            return images if isinstance(images, LazyRows) else standardize_images(images)
        self._check_value_range(images)
        return images

    def _check_value_range(self, images: Images) -> None:
        is_8_bit_range = self.seen_range == UINT8_RANGE
        if self.seen_range is None or (is_8_bit_range and images.dtype == np.uint8):
            return
        low, high = self.seen_range
        minimum, maximum = compute_value_range(images)
        margin = 0.5 if is_8_bit_range else (high - low) / 2
        outlier_count = sum(
            np.sum((chunk < low - margin) | (chunk > high + margin))
            for chunk in iter_chunks(images)
        )
        allowed_count = 0.01 * math.prod(images.shape) if self.units == "measured" else 0
        is_normalized = high - low > 50 and minimum >= 0 and 0 < maximum <= 1
        if outlier_count > allowed_count or is_normalized:
            raise InputError(
                f"the model expects raw pixel values from {low:g} to {high:g}. "
                f"Received: values from {minimum:g} to {maximum:g}"
            )


def standardize_images(images: np.ndarray) -> np.ndarray:
    """Return the float32 z-scores of each image in `images`, of shape (N, *spatial, C)."""
    axes = tuple(range(1, images.ndim))
    centered = images.astype(float)
    centered -= centered.mean(axes, keepdims=True)
    return (centered / np.sqrt(centered.var(axes, keepdims=True) + 1e-12)).astype("float32")


def check_finite(images: Images, name: str) -> None:
    """Raise `InputError`, naming `name`, unless `images` is a non-empty array of finite numbers."""
    if images.dtype.kind not in "buif":
        raise InputError(f"{name} must be numbers. Received: dtype={images.dtype}")
    if not images.ndim or 0 in images.shape:
        raise InputError(f"{name} are empty. Received: shape={images.shape}")
    if images.dtype.kind == "f" and not np.isfinite(compute_value_range(images)).all():
        raise InputError(f"{name} contain NaN or infinite pixels.")


def _estimate_percentile_range(images: Images) -> tuple[float, float]:
    """Return the 0.5 and 99.5 percentiles, so that outliers do not determine `pixel_range`."""
    stride = math.prod(images.shape) // CHUNK_VALUE_COUNT
    if stride % 2 == 0:  # An even stride would sample the same columns of every row.
        stride += 1
    values = np.concatenate([chunk.ravel()[::stride].copy() for chunk in iter_chunks(images)])
    low, high = np.percentile(values, [0.5, 99.5]).tolist()
    return low, high
