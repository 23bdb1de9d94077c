"""Safe archive and JSON reading, atomic writes, and directory locks."""

import itertools
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl_runtime.errors import InputError

MAX_UNPACKED_BYTES = 64 * 2**30
LOCK_FILE = ".lock"


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return every array in an `.npz` file. Pickled objects raise `InputError`."""
    with open_npz(path), np.load(path, allow_pickle=False) as arrays:
        return {key: np.asarray(arrays[key]) for key in arrays.files}


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open an `.npz` file as a zip archive.

    Raises:
        InputError: If it exceeds `MAX_UNPACKED_BYTES`, or if reading fails inside the block.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged, truncated or not an .npz file: {error}") from error
    except (ValueError, MemoryError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`.

    On exit, remove `directory` if this call created it and it is empty.

    Raises:
        InputError: If `directory` is a file, or if another process holds the lock.
    """
    from filelock import FileLock, Timeout

    if directory.exists() and not directory.is_dir():
        raise InputError(f"Expected a directory. Received: the file {directory}")
    lock_path = directory / LOCK_FILE
    if lock_path.exists() and lock_path.stat().st_size:
        raise InputError(f"{lock_path} belongs to another program. Choose another directory.")
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another process is writing to {directory}.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file, and deletes it on release.
            lock_path.unlink()
        lock.release()
        for path in itertools.takewhile(lambda path: not any(path.iterdir()), created):
            path.rmdir()


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are not hidden. It need not exist."""
    return sorted(path for path in directory.glob("*") if not path.name.startswith("."))


def check_directory_empty(directory: Path, allowed_names: Collection[str] = ()) -> None:
    """Raise `InputError` if `directory` has a visible entry that is not in `allowed_names`."""
    others = [path for path in list_visible_entries(directory) if path.name not in allowed_names]
    if others:
        raise InputError(
            f"Expected a new or empty directory, but {directory} contains other files: "
            f"{', '.join(path.name for path in others[:10])}"
        )


def claim_directory(identity_path: Path, identity: Any, allowed_names: Collection[str]) -> None:
    """Reserve a directory for one resumable job, or verify an earlier reservation.

    Args:
        identity_path: The JSON file in the directory that identifies the job.
        identity: A JSON value that is equal for the same data and settings.
        allowed_names: The entries that an unreserved directory may contain.

    Raises:
        InputError: If the directory contains other files or another job.
    """
    if not identity_path.exists():
        check_directory_empty(identity_path.parent, allowed_names)
        write_text(identity_path, to_json(identity))
    elif read_json(identity_path) != identity:
        raise InputError(
            f"{identity_path} describes a job with other data or settings. "
            "Choose another output directory."
        )


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def to_json(value: Any, ensure_ascii: bool = False) -> str:
    """Serialize `value` as strict JSON. Arrays become lists, and NaN and infinity become null."""
    with_constants = json.dumps(value, default=lambda array: array.tolist())
    without_constants = json.loads(with_constants, parse_constant=lambda _: None)
    return json.dumps(without_constants, indent=2, ensure_ascii=ensure_ascii) + "\n"


def read_json(path: Path) -> Any:
    """Return the content of a JSON file. Invalid JSON raises `InputError`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def check_suffix(path: Path, *suffixes: str) -> None:
    """Raise `InputError` unless the output `path` is a file name with one of `suffixes`."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--out must be a {' or '.join(suffixes)} file. Received: {path}")
