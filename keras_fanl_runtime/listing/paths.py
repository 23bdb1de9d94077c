"""Find a manifest's column of images, and resolve each of its cells to a file."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import AMBIGUOUS_WORDS, remove_image_suffix
from keras_fanl_runtime.listing.cells import Column, Table, get_column_key
from keras_fanl_runtime.listing.locator import ImageLocator, Lookup
from keras_fanl_runtime.listing.names import format_examples

PATH_NAME = re.compile(
    r"(path|file|image|img|scan|picture|photo)(path|file)?(name|id|index)?s?|id|idcode|isicid"
)
TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")
SAMPLE_SIZE = 40


class PathColumn(NamedTuple):
    """A column of images.

    Attributes:
        column: The paths or identifiers.
        look_up: Returns the paths that a cell may denote.
        has_directories: Whether the cells denote directories of images.
    """

    column: Column
    look_up: Lookup
    has_directories: bool = False


def is_path_header(cell: str, path_column: str | None) -> bool:
    """Return whether `cell` is the requested `path_column`, or else a usual name for one."""
    key = get_column_key(cell)
    if path_column is None:
        return bool(PATH_NAME.fullmatch(key))
    return key in map(get_column_key, TEMPLATE_FIELD.findall(path_column) or [path_column])


def find_path_column(table: Table, locator: ImageLocator, requested: str | None) -> PathColumn:
    """Return the `requested` column or template, or else the column that locates most images.

    Raises:
        InputError: If no column locates an image, or several do so equally.
    """
    if requested is None:
        columns = [column for column in table.columns if column.value_counts]
    elif TEMPLATE_FIELD.search(requested) and not table.find_column(requested):
        columns = [_expand_template(table, requested)]
    else:
        columns = [table.get_column(requested, "path_column")]
        table.check_cells(columns[0], lambda cell: not columns[0].value_counts, "the path is empty")
    columns = [column for column in columns if not _lists_masks(column)] or columns
    with_suffixes = [column for column in columns if _has_image_suffixes(column)]
    if len(with_suffixes) == 1 and requested is None:
        columns = with_suffixes
    # A label or a patient also names directories, so those count only if they are distinct.
    distinct = [column for column in columns if len(column.value_counts) > len(column.cells) / 2]
    directory_columns = [] if with_suffixes else distinct
    searches = [  # The candidates, whether they name directories, and whether to search for them
        (columns, False, False),
        ([column for column in directory_columns if _has_separators(column)], True, False),
        (columns, False, True),
        (directory_columns, True, False),
        (directory_columns, True, True),
    ]
    best: list[PathColumn] = []
    best_score = 0.0
    for candidates, has_directories, is_search in searches:
        for column in candidates:
            samples = _sample_values(column)
            look_up = (
                partial(locator.search, directories=has_directories)
                if is_search
                else locator.make_direct_lookup(samples, has_directories)
            )
            fraction = sum(bool(look_up(cell)) for cell in samples) / len(samples)
            # Labels such as `0` and `1` can match files too, but only a few.
            score = fraction * len(column.value_counts) * (column in distinct or fraction > 0.5)
            score *= 2 if PATH_NAME.fullmatch(column.key) else 1
            if score > best_score:
                best, best_score = [], score
            if score == best_score > 0 and column not in [match.column for match in best]:
                best.append(PathColumn(column, look_up, has_directories))
        if best_score > max(len(column.value_counts) for column in columns) / 2:
            return _select_unambiguous(table, best)
    named = [column for column in columns if PATH_NAME.fullmatch(column.key)]
    expected = with_suffixes or named or (columns if requested else [])
    if best and (best[0].column in expected or not expected):
        return best[0]
    if expected:  # `resolve_paths` reports the missing files.
        return PathColumn(expected[0], locator.search)
    raise InputError(
        f"{table.path}: no column names an image in {locator.root}. Set `image_directory` "
        "(--image-directory) or `path_column` (--path-column). "
        f"Its columns are: {', '.join(column.name for column in table.columns)}"
    )


def resolve_paths(
    table: Table, path_column: PathColumn, locator: ImageLocator, allow_missing: bool
) -> list[str]:
    """Return the absolute path that each row denotes.

    Raises:
        InputError: If a cell is empty or ambiguous, or its file is missing and not
            `allow_missing`.
    """
    column, look_up, has_directories = path_column
    table.check_spreadsheet_errors(column)
    table.check_cells(column, lambda cell: not cell, "the path is empty")
    paths, missing_rows = [], []
    for row, cell in enumerate(column.cells):
        matches = look_up(cell) or _find_variants(cell, locator)
        if len(matches) > 1 and not has_directories:
            matches = locator.narrow_matches(cell, matches, [c.cells[row] for c in table.columns])
        if len(matches) > 1:
            raise table.make_error(
                row,
                f"'{cell}' matches several files: {format_examples(matches)}. Select their "
                "directory with `image_directory` (--image-directory), or set --path-column to a "
                "template such as '{patient}/{image}.png'.",
            )
        if not matches:
            missing_rows.append(row)
        paths.append(_normalize_path(matches[0] if matches else locator.join_path(cell)))
    if missing_rows and not allow_missing:
        examples = format_examples([column.cells[row] for row in missing_rows])
        raise table.make_error(
            missing_rows[0],
            f"no such image in {locator.root}. {len(missing_rows):,} of {len(paths):,} rows name "
            f"a missing file in the column '{column.name}': {examples}. If the images are "
            "elsewhere, set `image_directory` (--image-directory).",
        )
    return paths


def _normalize_path(path: str) -> str:
    """Remove `.` and `..`. A `..` after a symbolic link needs the link resolved."""
    if f"{os.sep}..{os.sep}" not in path:
        return os.path.normpath(path)
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def _find_variants(cell: str, locator: ImageLocator) -> list[str]:
    """Return what is at `cell` itself, or differs from it only in letter case or suffix."""
    path = locator.join_path(cell)
    if os.path.isfile(path) or locator.is_sample_directory(path):
        return [path]
    directory = os.path.dirname(os.path.normpath(path)).casefold()
    return [
        match for match in locator.search(cell) if os.path.dirname(match).casefold() == directory
    ]


def _expand_template(table: Table, template: str) -> Column:
    columns = {
        name: table.get_column(name, "path_column") for name in TEMPLATE_FIELD.findall(template)
    }

    def expand_row(row: int) -> str:
        return TEMPLATE_FIELD.sub(lambda field: columns[field[1]].cells[row], template)

    return Column(template, list(map(expand_row, range(len(table.locations)))))


def _lists_masks(column: Column) -> bool:
    return not column.words.isdisjoint(AMBIGUOUS_WORDS - {"lesion"})


def _has_image_suffixes(column: Column) -> bool:
    samples = _sample_values(column)
    return sum(remove_image_suffix(cell) != cell for cell in samples) > len(samples) / 2


def _has_separators(column: Column) -> bool:
    return all(re.search(r"[/\\]", cell) for cell in _sample_values(column))


def _sample_values(column: Column) -> Sequence[str]:
    values = list(column.value_counts)
    return values[:: max(len(values) // SAMPLE_SIZE, 1)]


def _select_unambiguous(table: Table, matches: list[PathColumn]) -> PathColumn:
    """Return the first of `matches` if all of them denote the same files."""
    rows = range(0, len(table.locations), max(len(table.locations) // SAMPLE_SIZE, 1))
    files = [[match.look_up(match.column.cells[row]) for row in rows] for match in matches]
    if any(other != files[0] for other in files):
        names = " and ".join(f"'{match.column.name}'" for match in matches)
        raise InputError(
            f"{table.path}: the columns {names} name different images. "
            "Select one with `path_column` (--path-column)."
        )
    return matches[0]
