"""Expand the inputs of a prediction, which are files, directories and manifests, to image files."""

import os
from pathlib import Path
from typing import NamedTuple

from keras_fanl_runtime.discovery import Paths, SkippedFile, find_image_files
from keras_fanl_runtime.listing.annotations import drop_annotations
from keras_fanl_runtime.listing.rows import Rows, is_manifest, read_rows


class Source(NamedTuple):
    """One input and its image files. For a manifest, `paths` can repeat a file as `rows` does."""

    path: str
    paths: list[str]
    rows: Rows | None = None


class InputListing(NamedTuple):
    """The inputs, their image files in order, and the files that are not images."""

    sources: list[Source]
    paths: list[str]
    skipped: list[SkippedFile]


def list_inputs(
    inputs: Paths,
    path_column: str | None = None,
    image_directory: str | None = None,
    *,
    volumes: bool = False,
) -> InputListing:
    """List the image files of `inputs`, including missing ones, which decoding reports.

    Args:
        inputs: Image files, directories and manifests.
        path_column: A manifest's column of paths. It is detected by default.
        image_directory: The directory of a manifest's images, relative to the working directory
            if it exists there, and otherwise to the manifest.
        volumes: Whether a directory of DICOM slices is one sample.

    Raises:
        InputError: If a directory contains no image, or a manifest is malformed.
    """
    if image_directory and os.path.isdir(expanded := os.path.expanduser(image_directory)):
        image_directory = os.path.abspath(expanded)
    listing = InputListing([], [], [])
    for path in (os.fspath(given_path) for given_path in inputs):
        rows, paths, skipped = None, [path], []
        if is_manifest(path):
            rows = read_rows(
                Path(path), path_column, image_directory, volumes=volumes, allow_missing=True
            )
            paths, skipped = rows.paths, rows.skipped
        elif os.path.isdir(path):
            files = find_image_files([path], listing.skipped.append, volumes)
            paths, skipped = drop_annotations(list(files))
        listing.sources.append(Source(path, paths, rows))
        listing.paths.extend(dict.fromkeys(paths))
        listing.skipped.extend(skipped)
    return listing
