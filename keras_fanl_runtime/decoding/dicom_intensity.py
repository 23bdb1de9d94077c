"""Map DICOM stored values to physical or display values (PS3.3 C.11).

pydicom applies each transform. This module selects the attributes for a frame, and passes them in
the forms for which pydicom's functions follow the standard.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_fanl_runtime.decoding.base import DecodedImage
from keras_fanl_runtime.decoding.dicom_geometry import get_functional_group
from keras_fanl_runtime.decoding.dicom_modalities import MEASURED_MODALITIES, get_modality
from keras_fanl_runtime.errors import InputError

AIR_HU = -1024.0  # CT scanners pad with values far below it.
RGB_INTERPRETATIONS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")


def transform_frame(pixels: np.ndarray, dataset: Any, frame_index: int = 0) -> DecodedImage:
    """Apply the current reading rule to one frame.

    Args:
        pixels: Stored values of shape (rows, columns), or RGB of shape (rows, columns, 3).
        dataset: The file's pydicom dataset.
        frame_index: The frame's index in `dataset`.

    Raises:
        InputError: If the photometric interpretation is not supported.
    """
    modality, interpretation = get_modality(dataset), dataset.PhotometricInterpretation
    if interpretation == "PALETTE COLOR":
        image = _apply_palette(pixels, dataset)._replace(dicom_modality=modality)
        if dataset.RedPaletteColorLookupTableDescriptor[2] == 8 and image.values.max() < 256:
            return image._replace(values=image.values.astype(np.uint8), max_value=255)
        return image
    if interpretation in RGB_INTERPRETATIONS:
        return DecodedImage(pixels, pixels, 2**dataset.BitsStored - 1, modality)
    if interpretation not in ("MONOCHROME1", "MONOCHROME2"):
        raise InputError(
            "PhotometricInterpretation is not supported. Expected monochrome, RGB, YBR_FULL or "
            "palette color."
        )
    pixels = np.atleast_3d(pixels)
    pipeline = _GrayscalePipeline(dataset, frame_index)
    if pixels.dtype.kind == "f" or pipeline.is_measured:
        values, max_value = _map_values(pipeline.compute_measured_values, pixels), None
    elif pipeline.is_identity:
        values, max_value = pixels, pipeline.max_display_value
    else:
        values = _map_values(pipeline.compute_display_values, pixels)
        max_value = pipeline.max_display_value
    return DecodedImage(values, pixels, max_value, modality)


def transform_format_1(pixels: np.ndarray, dataset: Any) -> DecodedImage:
    """Apply the format-1 reading rule: no functional groups, VOI transform or pixel padding."""
    from pydicom.pixels import apply_modality_lut

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _apply_palette(pixels, dataset)
    values = apply_modality_lut(pixels, dataset)
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    modality = dataset.get("Modality") if dataset.BitsStored > 8 else None
    is_signed = dataset.PixelRepresentation == 1
    max_value = 2**dataset.BitsStored - 1
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        range_sum = -1 if is_signed else max_value
        values = (range_sum * slope + 2 * intercept) - values.astype(float)
    if modality == "CT":
        values = np.maximum(values, AIR_HU)
    if modality in ("CT", "MR") or is_signed or (slope, intercept) != (1, 0):
        max_value = None
    return DecodedImage(np.atleast_3d(values), np.atleast_3d(pixels), max_value, modality)


class _GrayscalePipeline:
    """The modality, VOI, presentation and padding transforms of one monochrome frame."""

    def __init__(self, dataset: Any, frame_index: int) -> None:
        self.modality = get_modality(dataset)
        self.bit_depth = dataset.get("BitsStored") or dataset.BitsAllocated
        self.min_stored = -(2 ** (self.bit_depth - 1)) if dataset.get("PixelRepresentation") else 0
        self.max_stored = self.min_stored + 2**self.bit_depth - 1
        self.padding_range = self._get_padding_range(dataset)

        group = get_functional_group(dataset, "PixelValueTransformationSequence", frame_index)
        self.slope = float(group.get("RescaleSlope") or 1)
        self.intercept = float(group.get("RescaleIntercept") or 0)
        self.modality_lut = _read_lut(group, "ModalityLUTSequence", dataset)
        group = get_functional_group(dataset, "FrameVOILUTSequence", frame_index)
        self.voi_lut = _read_lut(group, "VOILUTSequence", dataset)
        self.window = _read_window(group)
        # Radiographs state one inversion with both attributes (C.8.11.3.1.2).
        self.is_inverted = (
            dataset.PhotometricInterpretation == "MONOCHROME1"
            or dataset.get("PresentationLUTShape") == "INVERSE"
        )

    @property
    def is_measured(self) -> bool:
        if self.modality is None:  # A secondary capture in Hounsfield units
            return self.intercept <= -1000
        is_screenshot = self.bit_depth <= 8 and (self.slope, self.intercept) == (1, 0)
        return self.modality in MEASURED_MODALITIES and not is_screenshot

    @property
    def has_lut_or_window(self) -> bool:
        return any(step is not None for step in (self.modality_lut, self.voi_lut, self.window))

    @property
    def is_identity(self) -> bool:
        is_linear = not self.has_lut_or_window and self.padding_range is None
        return is_linear and self.slope > 0 and self.min_stored == 0 and not self.is_inverted

    @property
    def max_display_value(self) -> int:
        return 255 if self.has_lut_or_window else 2**self.bit_depth - 1

    def compute_measured_values(self, stored: np.ndarray) -> np.ndarray:
        values = self._apply_modality_transform(stored)
        if self.modality == "MR" and self.is_inverted:  # MR has no unit that fixes its polarity.
            values = sum(self._get_modality_range()) - values
        background = 0.0
        if self.modality == "CT" or self.intercept <= -1000:
            background = AIR_HU
        if self.modality == "CT":
            values = np.maximum(values, AIR_HU)
        return self._fill_padding(values, stored, background).astype("float32")

    def compute_display_values(self, stored: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_windowing

        values = self._apply_modality_transform(stored)
        if self.voi_lut is not None:
            fractions = self.voi_lut.map_values(values) / self.voi_lut.max_value
        elif self.window is not None:
            fractions = apply_windowing(values, self.window)
        else:  # The full output range of the modality transform is displayed (C.11.1.1.1).
            low, high = self._get_modality_range()
            fractions = (values - low) / (high - low)
        if self.is_inverted:
            fractions = 1 - fractions
        values = self._fill_padding(fractions, stored, 0) * self.max_display_value
        return values.round().astype(np.uint8) if self.bit_depth <= 8 else values.astype("float32")

    def _apply_modality_transform(self, stored: np.ndarray) -> np.ndarray:
        from pydicom import Dataset
        from pydicom.pixels import apply_modality_lut

        if self.modality_lut is not None:
            return self.modality_lut.map_values(stored)
        rescale = Dataset()
        rescale.RescaleSlope, rescale.RescaleIntercept = self.slope, self.intercept
        return apply_modality_lut(stored, rescale)

    def _get_modality_range(self) -> tuple[float, float]:
        if self.modality_lut is not None:
            return 0, self.modality_lut.max_value
        limits = self._apply_modality_transform(np.array([self.min_stored, self.max_stored]))
        return limits.min(), limits.max()

    def _get_padding_range(self, dataset: Any) -> tuple[int, int] | None:
        keywords = "PixelPaddingValue", "PixelPaddingRangeLimit"
        limits = [limit for limit in map(dataset.get, keywords) if isinstance(limit, int)]
        if self.min_stored < 0:  # Writers often encode a negative limit as unsigned.
            limits = [limit - 2**16 if limit >= 2**15 else limit for limit in limits]
        return (min(limits), max(limits)) if limits else None

    def _fill_padding(self, values: np.ndarray, stored: np.ndarray, fill: float) -> np.ndarray:
        if self.padding_range is None:
            return values
        low, high = self.padding_range
        return np.where((low <= stored) & (stored <= high), fill, values)


class _LookupTable:
    """A modality or VOI LUT, re-encoded with 16-bit entries.

    pydicom rejects a modality LUT with 12-bit entries, and overflows the index of an 8-bit one.
    """

    def __init__(self, item: Any, is_little_endian: bool) -> None:
        from pydicom import Dataset

        entry_count, self.first_input, bit_depth = item.LUTDescriptor
        self.entry_count = entry_count % 2**16 or 2**16
        entries = item.LUTData
        if isinstance(entries, bytes):
            word_dtype = "<u2" if is_little_endian else ">u2"
            entries = np.frombuffer(entries, word_dtype)
            if len(entries) < self.entry_count and bit_depth == 8:  # Two entries per word
                entries = entries.astype("<u2").view(np.uint8)
        entries = np.array(entries, np.uint16, ndmin=1)[: self.entry_count]
        if len(entries) < self.entry_count:
            raise InputError("LUTData has fewer entries than LUTDescriptor declares.")
        self.max_value = 2 ** max(bit_depth, int(entries.max()).bit_length()) - 1
        table = Dataset()
        table.add_new("LUTDescriptor", "US", [self.entry_count % 2**16, 0, 16])
        table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
        self.dataset = Dataset()
        self.dataset.set_original_encoding(False, True)
        self.dataset.ModalityLUTSequence = [table]

    def map_values(self, values: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_modality_lut

        indices = np.rint(values).astype(np.int64) - self.first_input
        return apply_modality_lut(indices, self.dataset).astype(float)


def _read_lut(group: Any, keyword: str, dataset: Any) -> _LookupTable | None:
    """Return the first LUT of the sequence `keyword` in `group`, if it has one."""
    items = group.get(keyword)
    if not items or not items[0].get("LUTDescriptor") or items[0].get("LUTData") is None:
        return None
    return _LookupTable(items[0], dataset.file_meta.TransferSyntaxUID.is_little_endian)


def _read_window(group: Any) -> Any:
    """Return a dataset for which `apply_windowing` maps the first window to [0, 1], or `None`."""
    from pydicom import Dataset

    center, width = group.get("WindowCenter"), group.get("WindowWidth")
    if center in (None, "") or width in (None, ""):
        return None
    window = Dataset()
    window.WindowCenter = np.ravel(center)[0].item()
    window.WindowWidth = np.ravel(width)[0].item()
    window.VOILUTFunction = group.get("VOILUTFunction") or "LINEAR"
    if window.WindowWidth <= 0 or (window.WindowWidth < 1 and window.VOILUTFunction == "LINEAR"):
        return None  # Invalid (C.11.2.1.2); writers use it for "no window".
    window.PhotometricInterpretation = "MONOCHROME2"
    window.BitsStored, window.PixelRepresentation = 1, 0
    return window


def _map_values(function: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Return the elementwise `function` of `pixels`, evaluated once per value in their range."""
    if pixels.dtype.kind == "f" or pixels.itemsize > 2:
        return function(pixels)
    low, high = int(pixels.min()), int(pixels.max())
    inputs = np.arange(low, high + 1)
    outputs = function(inputs)
    table = np.empty(2**16, outputs.dtype)
    table[inputs] = outputs  # Negative values index from the end.
    return table[pixels]


def _apply_palette(pixels: np.ndarray, dataset: Any) -> DecodedImage:
    from pydicom.pixels import apply_color_lut

    colors = apply_color_lut(pixels, dataset)[..., :3]
    return DecodedImage(colors, colors, np.iinfo(colors.dtype).max)
