"""Find image files in directories."""

import os
from collections.abc import Callable, Iterable, Iterator

from keras_fanl_runtime.decoding import CURRENT_RULE, FORMAT_1_RULE, FORMAT_1_SUFFIXES, SUFFIXES
from keras_fanl_runtime.decoding.base import SkippedFile, list_visible_entries
from keras_fanl_runtime.decoding.dicom import is_dicom, is_dicom_entry, is_slice
from keras_fanl_runtime.errors import InputError

type Paths = Iterable[str | os.PathLike[str]]
type SkipCallback = Callable[[SkippedFile], object]


def find_image_files(
    inputs: Paths, on_skip: SkipCallback | None = None, volumes: bool = False
) -> Iterator[str]:
    """Yield each file in `inputs`, and the image files under each directory in `inputs`.

    Args:
        inputs: Paths of files and directories.
        on_skip: As for `iter_image_files`.
        volumes: As for `iter_image_files`.

    Raises:
        InputError: If a directory contains no image file.
    """
    for given_path in inputs:
        path = os.fspath(given_path)
        if not os.path.isdir(path):
            yield path
            continue
        image_paths = iter_image_files(path, on_skip, volumes)
        first_path = next(image_paths, None)
        if first_path is None:
            raise InputError(f"{path} contains no image file. Expected: {', '.join(SUFFIXES)}")
        yield first_path
        yield from image_paths


def iter_image_files(
    directory: str,
    on_skip: SkipCallback | None = None,
    volumes: bool = False,
    rule: str = CURRENT_RULE,
) -> Iterator[str]:
    """Yield the image files under `directory` in sorted order, following symbolic links.

    Args:
        directory: The root of the search. Hidden entries and `__MACOSX` are ignored.
        on_skip: Called for each visible file that is not read.
        volumes: Whether to yield a directory of DICOM slices as one path.
        rule: The reading rule, which determines the recognized suffixes.
    """
    suffixes = FORMAT_1_SUFFIXES if rule == FORMAT_1_RULE else SUFFIXES

    def walk_directory(path: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real_path = os.path.realpath(path)
        if real_path in ancestors:  # A symbolic link cycle
            return
        entries = list_visible_entries(path)
        is_series = volumes and any(is_dicom_entry(e) and is_slice(e.path) for e in entries)
        if is_series:
            yield path
        for entry in entries:
            if entry.is_dir():
                yield from walk_directory(entry.path, (*ancestors, real_path))
                continue
            if is_series and is_dicom_entry(entry):
                continue
            reason = "not a slice of its directory's DICOM series" if is_series else None
            reason = reason or _get_skip_reason(entry, suffixes)
            if reason is None:
                yield entry.path
            elif on_skip:
                on_skip(SkippedFile(entry.path, reason))

    return walk_directory(directory, ())


def _get_skip_reason(entry: os.DirEntry[str], suffixes: tuple[str, ...]) -> str | None:
    """Return why `entry` is not read, or `None` if it is."""
    has_image_suffix = entry.name.lower().endswith(suffixes)
    if not entry.is_file():
        if os.path.exists(entry.path):  # Opening a pipe or a device would block.
            return "not a regular file"
        return None if has_image_suffix else "a broken symbolic link"  # Decoding reports an image.
    try:
        if has_image_suffix or is_dicom(entry.path):
            return None
    except OSError as error:
        return f"cannot be opened: {error.strerror}"
    suffix = os.path.splitext(entry.name)[1]
    return f"{suffix.lower()} is not a supported image format" if suffix else "no suffix, not DICOM"
