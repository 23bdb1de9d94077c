"""Decode a list of image files into one array."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from keras_fanl.datasets.dataset import Reading
from keras_fanl.datasets.format_inference import (
    Sample,
    complete_input_format,
    describe_image,
    infer_input_format,
)
from keras_fanl_runtime.arrays import IN_MEMORY_BYTES, fingerprint_image
from keras_fanl_runtime.compatibility import check_compatibility, get_16_bit_peak
from keras_fanl_runtime.decoding import (
    CURRENT_RULE,
    FORMAT_1_RULE,
    DecodedImage,
    NoImageError,
    decode_file,
)
from keras_fanl_runtime.decoding.base import SkippedFile
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import UINT8_RANGE, InputFormat, check_finite
from keras_fanl_runtime.loading import convert_to_format, wrap_read_errors

SURVEY_FILE_COUNT = 200  # The format is inferred from this many evenly spaced files.
SURVEY_CACHE_BYTES = 2**28  # Surveyed images are kept up to this size, to be decoded only once.
MIN_THREADED_FILE_BYTES = 20_000  # Smaller files spend most of their time holding the GIL.
FILES_PER_BATCH = 64


class DecodedFiles(NamedTuple):
    """The samples in a list of files.

    Attributes:
        images: Shape (N, *input_format.shape). `None` from `scan_files`.
        input_format: The given format, or the inferred one, to be completed by `fit_range`.
        modality: The augmentation modality, if the format was inferred and one is known.
        patient_ids: Each sample's DICOM PatientID, or `None`.
        fingerprints: Each sample's `fingerprint_image`.
        kept_indices: Each sample's index in the list of files, shape (N,).
        skipped: The files that are not samples.
    """

    images: Any
    input_format: InputFormat
    modality: str | None
    patient_ids: list[str | None]
    fingerprints: list[str]
    kept_indices: np.ndarray
    skipped: list[SkippedFile]


def allocate_array(shape: tuple[int, ...], dtype: Any, cache: Path | None) -> np.ndarray:
    """Return an uninitialized array, mapped from a temporary file in `cache` if it is large."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if cache is None or byte_count <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache) as file:
        # Write every block, so that a full disk raises here and not SIGBUS on a mapped write.
        for start in range(0, byte_count, 2**24):
            file.write(bytes(min(2**24, byte_count - start)))
        return np.memmap(file, dtype, "r+", shape=shape)


def decode_files(
    paths: list[str],
    reading: Reading,
    format: InputFormat | None,
    cache: Path | None,
    rule: str = CURRENT_RULE,
) -> DecodedFiles:
    """Decode image files into one array.

    Args:
        paths: Image files, or directories of DICOM slices.
        reading: Provides the image size and the modality if `format` is `None`.
        format: A trained model's input format, or `None` to infer one from the files.
        cache: The directory for an array larger than `IN_MEMORY_BYTES`.
        rule: The reading rule if `format` is `None`.

    Returns:
        The samples. `images` is uint8 if every file is read as 8-bit, and else float32.

    Raises:
        InputError: Listing every file that is unreadable or incompatible with the others.
    """
    return _read_files(paths, reading, format, cache, rule, keep_images=True)


def scan_files(paths: list[str], reading: Reading) -> DecodedFiles:
    """Validate and fingerprint `paths` like `decode_files`, without resizing or keeping images."""
    return _read_files(paths, reading, None, None, CURRENT_RULE, keep_images=False)


class _ImageBuffer:
    """An array that is filled row by row, and widened from uint8 when a row requires it."""

    def __init__(self, row_count: int, format: InputFormat, cache: Path | None) -> None:
        self.shape = (row_count, *format.shape)
        self.cache = cache
        self.row_count = 0
        self.array: Any = None
        self.fixed_dtype: Any = None
        if format.rule == FORMAT_1_RULE:
            is_8_bit = format.units == "display" and format.seen_range == UINT8_RANGE
            self.fixed_dtype = np.uint8 if is_8_bit else np.float32
        elif format.units != "display":
            self.fixed_dtype = np.float32

    def append_image(self, values: np.ndarray) -> None:
        dtype = self.fixed_dtype or (np.uint8 if values.dtype == np.uint8 else np.float32)
        if self.array is None:
            self.array = allocate_array(self.shape, dtype, self.cache)
        elif not np.can_cast(dtype, self.array.dtype):
            widened = allocate_array(self.shape, dtype, self.cache)
            widened[: self.row_count] = self.array[: self.row_count]
            self.array = widened
        needs_rounding = dtype == np.uint8 and values.dtype.kind == "f"
        self.array[self.row_count] = np.round(values) if needs_rounding else values
        self.row_count += 1


def _read_files(
    paths: list[str],
    reading: Reading,
    given_format: InputFormat | None,
    cache: Path | None,
    rule: str,
    keep_images: bool,
) -> DecodedFiles:
    surveyed: dict[str, DecodedImage] = {}
    if given_format is None:
        format, modality, surveyed = _survey_files(paths, reading, rule)
    else:
        format, modality = given_format, None

    def read_sample(path: str) -> tuple[Any, Sample, tuple[SkippedFile, ...]]:
        decoded = surveyed.pop(path, None) or decode_file(path, format.rule)
        values = None
        if keep_images:
            values = convert_to_format(decoded, format)
        else:
            check_compatibility(decoded, format)
            check_finite(decoded.values[None], "the images")
        fingerprint, peak = fingerprint_image(decoded.stored_values), get_16_bit_peak(decoded)
        sample = Sample(path, fingerprint, decoded.patient_id, decoded.dicom_modality, peak)
        return values, sample, decoded.skipped

    buffer = _ImageBuffer(len(paths), format, cache)
    samples, kept_indices, skipped, errors = [], [], [], []
    results = _map_files(read_sample, paths)
    progress = tqdm(results, "Reading", len(paths), leave=False, delay=2, mininterval=1)
    for index, (path, result) in enumerate(zip(paths, progress, strict=True)):
        if isinstance(result, NoImageError):
            skipped.append(SkippedFile(path, str(result).removeprefix(f"{path}: ")))
        elif isinstance(result, InputError):
            errors.append(str(result))
        else:
            values, sample, skipped_in_series = result
            if keep_images:
                buffer.append_image(values)
            samples.append(sample)
            kept_indices.append(index)
            skipped.extend(skipped_in_series)
    if errors or not samples:
        errors = errors or [f"{path}: {reason}" for path, reason in skipped]
        raise InputError("\n  ".join([f"{len(errors):,} files cannot be read:", *errors]))

    patient_ids = [sample.patient_id for sample in samples]
    return DecodedFiles(
        images=buffer.array[: len(samples)] if keep_images else None,
        input_format=given_format or complete_input_format(format, samples, reading),
        modality=modality,
        patient_ids=patient_ids if format.rule == FORMAT_1_RULE else _drop_zero_ids(patient_ids),
        fingerprints=[sample.fingerprint for sample in samples],
        kept_indices=np.array(kept_indices),
        skipped=skipped,
    )


def _survey_files(
    paths: list[str], reading: Reading, rule: str
) -> tuple[InputFormat, str | None, dict[str, DecodedImage]]:
    """Return the inferred format and modality, and the decoded images that fit in the cache."""
    paths = paths[:: max(math.ceil(len(paths) / SURVEY_FILE_COUNT), 1)]
    max_image_bytes = SURVEY_CACHE_BYTES // max(len(paths), 1)
    images = {}

    def describe_file(path: str) -> Any:
        decoded = decode_file(path, rule)
        is_mapped = isinstance(decoded.values, np.memmap)  # It holds a file descriptor.
        if (
            not is_mapped
            and decoded.values.nbytes + decoded.stored_values.nbytes <= max_image_bytes
        ):
            images[path] = decoded
        return describe_image(decoded)

    results = _map_files(describe_file, paths)
    descriptions = [result for result in results if not isinstance(result, InputError)]
    return *infer_input_format(descriptions, reading, rule), images


def _drop_zero_ids(patient_ids: list[str | None]) -> list[str | None]:
    """Replace all-zero IDs with `None`, unless other IDs show that patients are numbered from 0."""
    distinct_ids = set(filter(None, patient_ids))
    zero_ids = {patient_id for patient_id in distinct_ids if not patient_id.strip("0")}
    if any(re.fullmatch(r"0*\d\d?", patient_id) for patient_id in distinct_ids - zero_ids):
        return patient_ids
    return [None if patient_id in zero_ids else patient_id for patient_id in patient_ids]


def _map_files(function: Callable[[str], Any], paths: Sequence[str]) -> Iterator[Any]:
    """Yield each file's result or `InputError` in order, using threads only for large files."""

    def call_function(path: str) -> Any:
        try:
            with wrap_read_errors(path):
                return function(path)
        except InputError as error:
            return error

    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8)) as pool:
        for start in range(0, len(paths), FILES_PER_BATCH):
            batch = paths[start : start + FILES_PER_BATCH]
            map_function = pool.map if _is_large(batch[0]) else map
            yield from map_function(call_function, batch)


def _is_large(path: str) -> bool:
    if os.path.isfile(path):
        return os.path.getsize(path) > MIN_THREADED_FILE_BYTES
    return os.path.isdir(path)
