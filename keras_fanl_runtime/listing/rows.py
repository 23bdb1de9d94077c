"""Resolve the rows of a CSV or Excel manifest to image files and groups."""

import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from keras_fanl_runtime.discovery import SkippedFile, iter_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import drop_annotations
from keras_fanl_runtime.listing.cells import Column, Table
from keras_fanl_runtime.listing.columns import Groups, check_identifiers, find_named_groups
from keras_fanl_runtime.listing.locator import ImageLocator
from keras_fanl_runtime.listing.paths import find_path_column, is_path_header, resolve_paths
from keras_fanl_runtime.listing.patients import Identifiers, normalize_identifiers
from keras_fanl_runtime.listing.reader import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, read_table

SAMPLE_COLUMNS = ("file", "label", "split", "group")
LABEL_INDEX_COLUMN = "label_index"
# Replaces a DICOM PatientID, which is read from the header again on loading.
DICOM_GROUP = re.compile(r"dicom patient \d+")
INDICATOR_PREFIX = "label:"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz")


class Rows(NamedTuple):
    """A table with one image file in each row."""

    table: Table
    path_column: Column | None
    paths: list[str]
    directories: Identifiers  # The directory that a row named, if it was expanded to its files
    skipped: list[SkippedFile]


def is_manifest(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the suffix of a text table or a workbook, and is no directory."""
    has_suffix = os.fspath(path).lower().endswith((*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES))
    return has_suffix and not os.path.isdir(path)


def read_rows(
    path: Path,
    path_column_name: str | None,
    image_directory: str | None,
    *,
    volumes: bool,
    allow_missing: bool,
) -> Rows:
    """Read a manifest. A row that names a directory becomes one for each file, unless `volumes`.

    Raises:
        InputError: If the table is malformed or has no column of images, or if a file is missing
            and `allow_missing` is false.
    """
    locator = ImageLocator(path, image_directory)
    is_header = partial(is_path_header, path_column=path_column_name)
    table = read_table(path, is_header, locator.is_image)
    path_column = find_path_column(table, locator, path_column_name)
    position = next(
        (index for index, column in enumerate(table.columns) if column is path_column.column), None
    )
    cells = path_column.column.cells
    archives = [cell for cell in cells if cell.lower().endswith(ARCHIVE_SUFFIXES)]
    skipped = [SkippedFile(cell, "an archive, not an image") for cell in archives]
    if archives and position is not None:
        is_archive = set(archives).__contains__
        table = table.select_rows([row for row, cell in enumerate(cells) if not is_archive(cell)])
        path_column = path_column._replace(column=table.columns[position])
    paths = resolve_paths(table, path_column, locator, allow_missing)
    directories: Identifiers = [None] * len(paths)
    if path_column.has_directories and not volumes and not is_export(table):
        pairs = [
            (row, file)
            for row, directory in enumerate(paths)
            for file in _list_images(directory, locator, skipped)
        ]
        directories = [path_column.column.cells[row] for row, _ in pairs]
        table, paths = table.select_rows([row for row, _ in pairs]), [file for _, file in pairs]
    if not paths:
        raise InputError(f"{path} lists no image.")
    column = None if position is None else table.columns[position]
    return Rows(table, column, paths, directories, skipped)


def _list_images(directory: str, locator: ImageLocator, skipped: list[SkippedFile]) -> list[str]:
    """Return the images under `directory`, and append its other files to `skipped`."""
    if not locator.is_sample_directory(directory):
        return [directory]
    images, annotations = drop_annotations(list(iter_image_files(directory, skipped.append)))
    skipped += annotations if images else [SkippedFile(directory, "a directory without images")]
    return images


def is_export(table: Table) -> bool:
    """Return whether `table` has the columns that `write_manifest` writes."""
    names = tuple(column.name for column in table.columns)
    extra_names = names[len(SAMPLE_COLUMNS) :]
    return names[: len(SAMPLE_COLUMNS)] == SAMPLE_COLUMNS and all(
        name == LABEL_INDEX_COLUMN or name.startswith(INDICATOR_PREFIX) for name in extra_names
    )


def find_groups(table: Table, columns: list[Column], group_column: str | None) -> Groups | None:
    """Return the groups in `group_column`, or else in those of `columns` with a matching name."""
    if group_column or not is_export(table):
        return find_named_groups(table, columns, group_column)
    column = table.get_column("group", "group_column")
    check_identifiers(table, column)
    identifiers = [
        None if name and DICOM_GROUP.fullmatch(name) else name
        for name in normalize_identifiers(column.cells)
    ]
    return Groups([column], True, identifiers)
