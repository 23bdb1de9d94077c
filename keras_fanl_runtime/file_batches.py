"""Decode image files on threads, in batches that keep their order."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from keras_fanl_runtime.arrays import CHUNK_VALUE_COUNT
from keras_fanl_runtime.decoding import decode_file
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.loading import convert_to_format, wrap_read_errors

MAX_BATCH_SIZE = 1024
MAX_THREAD_COUNT = 8  # Each holds one file at its full size.
MIN_PARALLEL_BYTES = 8192  # Decoding a smaller file mostly holds the GIL.


class FileBatch(NamedTuple):
    """The result of decoding consecutive files.

    Attributes:
        paths: The N readable files.
        images: Their pixels in the model's input format.
        patient_ids: Their DICOM PatientID, or `None`.
        errors: The path and the error of each other file.
    """

    paths: list[str]
    images: list[np.ndarray]
    patient_ids: list[str | None]
    errors: list[tuple[str, InputError]]


def get_batch_size(input_format: InputFormat) -> int:
    """Return the number of samples to hold in memory at once."""
    return min(4 * max(CHUNK_VALUE_COUNT // math.prod(input_format.shape), 1), MAX_BATCH_SIZE)


def iter_file_batches(paths: Sequence[str], input_format: InputFormat) -> Iterator[FileBatch]:
    """Yield the content of `paths`, and decode the next batch while the caller uses one."""

    def decode_files(shard: Sequence[str]) -> FileBatch:
        batch = FileBatch([], [], [], [])
        for path in shard:
            try:
                with wrap_read_errors(path):
                    decoded = decode_file(path, input_format.rule)
                    batch.images.append(np.array(convert_to_format(decoded, input_format)))
            except InputError as error:
                batch.errors.append((path, error))
            else:
                batch.paths.append(path)
                batch.patient_ids.append(decoded.patient_id)
        return batch

    thread_count = _count_threads(paths)
    shard_size = math.ceil(max(min(get_batch_size(input_format), len(paths)), 1) / thread_count)
    shards = itertools.batched(paths, shard_size, strict=False)
    executor = ThreadPoolExecutor(thread_count)
    try:
        results = executor.map(decode_files, shards, buffersize=thread_count)
        for parts in itertools.batched(results, thread_count, strict=False):
            yield FileBatch(*([*itertools.chain(*lists)] for lists in zip(*parts, strict=True)))
    finally:
        executor.shutdown(cancel_futures=True)


def _count_threads(paths: Sequence[str]) -> int:
    for path in paths[:: max(len(paths) // 8, 1)]:
        with suppress(OSError, ValueError):  # Decoding reports it.
            if os.path.isdir(path) or os.path.getsize(path) >= MIN_PARALLEL_BYTES:
                return min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)
    return 1
