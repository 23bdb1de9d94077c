"""Replace the content of a run directory atomically.

A new run is written to a staging subdirectory, and replaces the previous run once it is complete.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_fanl.runs.record import read_record
from keras_fanl.runs.sample_index import SampleIndex
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import check_directory_empty, write_atomically
from keras_fanl_runtime.outputs import check_replaceable, remove_output, write_output
from keras_fanl_runtime.run_layout import (
    CACHE_DIRECTORY,
    CACHED_ONNX_PATTERN,
    CHECKPOINT_FILE,
    CONFIG_FILE,
    DATA_HASH_FILE,
    DERIVED_FILES,
    FORMAT_1_SAMPLES_FILE,
    LOGS_DIRECTORY,
    RECORD_FILE,
    RUN_FILES,
    SAMPLES_FILE,
    STAGING_DIRECTORY,
)

# Keras's TensorBoard callback writes to subdirectories, so it does not match at this level.
EVENT_FILE_PATTERN = "events.out.tfevents.*"


def can_resume(directory: Path) -> bool:
    """Return whether `directory` contains an unfinished run with a checkpoint."""
    staging = directory / STAGING_DIRECTORY
    return (staging / CHECKPOINT_FILE).exists() and (staging / DATA_HASH_FILE).exists()


def check_output_directory(directory: Path, overwrite: bool) -> None:
    """Verify that a new run may be written to `directory`.

    Raises:
        InputError: If it contains a run and `overwrite` is false, or if it contains other files
            and no run, or other files under the names that a run uses.
    """
    staging = directory / STAGING_DIRECTORY
    if (directory / RECORD_FILE).exists():
        record = read_record(directory)
        if not overwrite:
            raise InputError(f"{directory} already contains a run. Set --out or --overwrite.")
        if record["format_version"] > 1:
            check_replaceable(directory / FORMAT_1_SAMPLES_FILE)
        elif (directory / SAMPLES_FILE).exists():
            SampleIndex.read(directory)
        if record["plan"] is None:  # `create_run` writes no configuration.
            check_replaceable(directory / CONFIG_FILE)
    elif not (staging / DATA_HASH_FILE).exists():
        check_directory_empty(directory, (STAGING_DIRECTORY, CACHE_DIRECTORY))
    elif not (staging / RECORD_FILE).exists():  # Otherwise a commit was interrupted.
        check_replaceable(*(directory / name for name in RUN_FILES))
    if can_resume(directory) and not overwrite:
        raise InputError(f"{directory} contains an unfinished run. Set --resume or --overwrite.")
    if not (staging / DATA_HASH_FILE).exists():
        check_replaceable(staging)
    if not (directory / LOGS_DIRECTORY).is_dir():
        check_replaceable(directory / LOGS_DIRECTORY)


@contextmanager
def stage_run(directory: Path, data_hash: str, resume: bool = False) -> Iterator[Path]:
    """Yield the staging directory, and commit its files to `directory` if the block succeeds.

    After a failure, the staging directory is kept only if it contains a checkpoint.

    Args:
        directory: The run directory, which `check_output_directory` has accepted.
        data_hash: The dataset's SHA-256, which a resumed run must match.
        resume: Whether to keep the content of an existing staging directory.
    """
    staging = directory / STAGING_DIRECTORY
    if not resume:
        _remove_staging(staging)
        staging.mkdir()
        (staging / DATA_HASH_FILE).write_text(data_hash)
    try:
        yield staging
    except BaseException:
        if not can_resume(directory):
            _remove_staging(staging)
        raise
    _commit_staging(staging, directory)
    _remove_staging(staging)


def _commit_staging(staging: Path, directory: Path) -> None:
    """Copy the staged run into place. After an interruption, it can still be resumed."""
    logs = directory / LOGS_DIRECTORY
    is_format_1 = (directory / RECORD_FILE).exists() and read_record(directory)[
        "format_version"
    ] == 1
    for name in DERIVED_FILES:
        remove_output(directory / name)
    for path in (directory / CACHE_DIRECTORY).glob(CACHED_ONNX_PATTERN):
        path.unlink(missing_ok=True)
    for path in logs.glob(EVENT_FILE_PATTERN):
        if is_format_1:  # It has no receipts.
            path.unlink()
        remove_output(path)
    for name in reversed(RUN_FILES):  # The record goes first, so no mix of two runs can be opened.
        (directory / name).unlink(missing_ok=True)
    for path in (staging / LOGS_DIRECTORY).glob(EVENT_FILE_PATTERN):
        with write_output(logs / path.name) as temporary:
            shutil.copyfile(path, temporary)
    for name in RUN_FILES:
        if (staging / name).exists():
            with write_atomically(directory / name) as temporary:
                shutil.copyfile(staging / name, temporary)


def _remove_staging(staging: Path) -> None:
    if staging.exists():
        (staging / CHECKPOINT_FILE).unlink(
            missing_ok=True
        )  # First, so that no partial state resumes
        shutil.rmtree(staging)
