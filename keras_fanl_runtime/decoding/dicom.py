"""Read DICOM images and series with pydicom.

No header value except the modality may reach a message, because any element can identify a patient.
"""

import logging
import math
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from keras_fanl_runtime.decoding import dicom_geometry, dicom_intensity
from keras_fanl_runtime.decoding.base import (
    FORMAT_1_RULE,
    MAX_PIXELS,
    MAX_VOXELS,
    DecodedImage,
    NoImageError,
    SkippedFile,
    check_pixel_count,
    import_optional,
    list_visible_entries,
)
from keras_fanl_runtime.decoding.dicom_modalities import ANNOTATION_MODALITIES, get_modality
from keras_fanl_runtime.errors import InputError

SUFFIXES = (".dcm", ".dicom", ".ima")
PIXEL_DATA_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
REQUIRED_KEYWORDS = ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation")
# Matched against a lowercase PatientID without spaces and punctuation.
PLACEHOLDER_ID = re.compile(
    r"(anon|anonym|anonymous|anonymi[sz]ed?|(de)?identified|deid|unknown|unk|removed|redacted|hidden"
    r"|dummy|default|test|blank|empty|missing|none|null|nil|nan?|no|not(set|available|specified)|x{3,})?"
    r"(patient|subject)?(id)?"
)


def is_dicom(path: str) -> bool:
    """Return whether `path` has the DICOM prefix. Scanners often write files with no suffix."""
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM" and os.path.basename(path).upper() != "DICOMDIR"


def is_dicom_entry(entry: os.DirEntry[str]) -> bool:
    """Return whether a directory entry is a DICOM file, by its suffix or its prefix."""
    return entry.is_file() and (entry.name.lower().endswith(SUFFIXES) or is_dicom(entry.path))


def is_slice(path: str) -> bool:
    """Return whether the DICOM file `path` is a single-frame image, reading only its header."""
    try:
        with _protect_header():
            return _get_frame_count(_read_header(path)) == 1
    except NoImageError:
        return False
    except InputError, OSError:
        return True  # `read_series` reports the error.


def read_dicom(path: str, rule: str) -> DecodedImage:
    """Read a single-frame image, or a multi-frame file whose frames are the slices of a volume."""
    with _protect_header():
        dataset = _read_header(path)
        if _get_frame_count(dataset) > 1:
            return _assemble_volume([dataset])
        pixels = _decode_pixels(dataset)
        if rule == FORMAT_1_RULE:
            image = dicom_intensity.transform_format_1(pixels, dataset)
        else:
            image = dicom_intensity.transform_frame(pixels, dataset)
        return image._replace(patient_id=_get_patient_id(dataset, rule))


def read_series(directory: str) -> DecodedImage:
    """Assemble the DICOM slices directly in `directory` into one volume in RAS+ orientation."""
    datasets, skipped = [], []
    with _protect_header():
        for entry in filter(is_dicom_entry, list_visible_entries(directory)):
            try:
                with _protect_header():
                    dataset = _read_header(entry.path)
                    _check_is_series_slice(dataset)
                datasets.append(dataset)
            except NoImageError as error:
                skipped.append(SkippedFile(entry.path, str(error)))
            except InputError as error:
                raise InputError(f"{entry.name}: {error}") from None
        if not datasets:
            raise (NoImageError if skipped else InputError)("a directory with no DICOM slices")
        series_count = len({dataset.get("SeriesInstanceUID") for dataset in datasets})
        if series_count > 1:
            raise InputError(
                f"expected one DICOM series per directory, but found {series_count}. "
                "Move each series to its own directory."
            )
        return _assemble_volume(datasets)._replace(skipped=tuple(skipped))


class _PydicomSilencer:
    """Suppress pydicom's warnings and log records while any thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        # Both settings are process-wide, so only the outermost context changes them.
        with self._lock:
            if not self._entry_count:
                logger = logging.getLogger("pydicom")
                self._restore_stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
                self._restore_stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module="pydicom|keras_fanl_runtime")
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._restore_stack.close()


_SILENCER = _PydicomSilencer()


@contextmanager
def _protect_header() -> Iterator[None]:
    """Keep pydicom's messages, which quote header values, out of logs and exceptions."""
    import_optional("pydicom", "DICOM")
    try:
        with _SILENCER:
            yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(
            f"the DICOM header is truncated or has an invalid value ({type(error).__name__})."
        ) from None


def _read_header(path: str) -> Any:
    """Return the dataset of an image file, with large pixel data left on disk."""
    import pydicom

    dataset: Any = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if not any(keyword in dataset for keyword in PIXEL_DATA_KEYWORDS):
        sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
        if not sop_class:
            raise InputError("not a DICOM file, or truncated within its header.")
        raise NoImageError("a DICOM file with no pixel data")
    if missing := [keyword for keyword in REQUIRED_KEYWORDS if not dataset.get(keyword)]:
        raise InputError(f"the DICOM header lacks {', '.join(missing)}.")
    check_pixel_count((dataset.Rows, dataset.Columns), MAX_PIXELS)
    if not dataset.file_meta.get("TransferSyntaxUID"):  # A file with no file meta information
        dataset.file_meta.TransferSyntaxUID = {
            (True, True): pydicom.uid.ImplicitVRLittleEndian,
            (False, True): pydicom.uid.ExplicitVRLittleEndian,
            (False, False): pydicom.uid.ExplicitVRBigEndian,
        }[dataset.original_encoding]
    if get_modality(dataset) in ANNOTATION_MODALITIES and _get_frame_count(dataset) > 1:
        raise NoImageError(f"a DICOM annotation ({get_modality(dataset)})")
    return dataset


def _get_frame_count(dataset: Any) -> int:
    return max(int(dataset.get("NumberOfFrames") or 1), 1)


def _get_patient_id(dataset: Any, rule: str | None = None) -> str | None:
    patient_id = str(dataset.get("PatientID") or "").strip()
    is_placeholder = PLACEHOLDER_ID.fullmatch(re.sub(r"[\W_]", "", patient_id.lower()))
    return None if is_placeholder and rule != FORMAT_1_RULE else patient_id or None


def _check_is_series_slice(dataset: Any) -> None:
    if "LOCALIZER" in (dataset.get("ImageType") or ()):
        raise NoImageError("a localizer image in a DICOM series")
    if get_modality(dataset) in ANNOTATION_MODALITIES:
        raise NoImageError(f"a DICOM annotation ({get_modality(dataset)})")


def _decode_pixels(dataset: Any) -> np.ndarray:
    """Return the stored values, with color as RGB, or raise `InputError` with the cause."""
    from pydicom.pixels import get_decoder, pixel_array
    from pydicom.pixels.utils import get_expected_length

    from keras_fanl_runtime.decoding import dicom_codecs  # Importing it registers the plugin.

    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    try:
        get_decoder(transfer_syntax)
    except NotImplementedError:
        raise InputError(
            "the DICOM transfer syntax is not supported. Expected uncompressed, deflated, RLE, "
            "JPEG, JPEG Lossless, JPEG-LS or JPEG 2000 pixel data."
        ) from None
    try:
        return pixel_array(dataset, allow_excess_frames=False)
    except RuntimeError, StopIteration:
        if transfer_syntax in dicom_codecs.DECODER_DEPENDENCIES:
            import_optional("imagecodecs", "Compressed DICOM")
        raise InputError("the compressed DICOM pixel data is corrupt or truncated.") from None
    except ValueError:
        if transfer_syntax.is_encapsulated:
            raise InputError("the compressed DICOM pixel data does not match its header.") from None
        if "PixelData" in dataset and len(dataset.PixelData or b"") < get_expected_length(dataset):
            raise InputError("the DICOM pixel data is truncated.") from None
        raise


def _assemble_volume(datasets: list[Any]) -> DecodedImage:
    """Stack all frames of `datasets` in geometric order."""
    frame_counts = [_get_frame_count(dataset) for dataset in datasets]
    sizes = {(dataset.Rows, dataset.Columns) for dataset in datasets}
    if len(sizes) > 1:
        raise InputError("the slices of the DICOM series differ in size.")
    check_pixel_count((sum(frame_counts), math.prod(*sizes)), MAX_VOXELS)
    geometry = dicom_geometry.compute_geometry(datasets, frame_counts)
    frames = []
    for dataset, frame_count in zip(datasets, frame_counts, strict=True):
        try:
            pixels = _decode_pixels(dataset)
        except InputError as error:
            if len(datasets) == 1:
                raise
            raise InputError(f"{os.path.basename(dataset.filename)}: {error}") from None
        for index, frame in enumerate(pixels if frame_count > 1 else [pixels]):
            frames.append(dicom_intensity.transform_frame(frame, dataset, index))
    if len({(frame.max_value, frame.dicom_modality) for frame in frames}) > 1:
        raise InputError("the slices of the DICOM series differ in modality or bit depth.")
    return frames[0]._replace(
        values=geometry.stack_slices([frame.values for frame in frames]),
        stored_values=geometry.stack_slices([frame.stored_values for frame in frames]),
        patient_id=_get_patient_id(datasets[0]),
    )
