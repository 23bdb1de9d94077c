"""Find a manifest's split and group columns, by their names and their values."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.cells import Column, Table, parse_indicator
from keras_fanl_runtime.listing.names import PATIENT_WORDS, SPLIT_WORDS, parse_split
from keras_fanl_runtime.listing.patients import (
    Identifiers,
    merge_identifiers,
    normalize_identifiers,
)
from keras_fanl_runtime.listing.splits import TEST, TRAIN, VAL, find_leaks, link_groups

SPLIT_ABBREVIATIONS = {"tr": TRAIN, "trn": TRAIN, "va": VAL, "eval": VAL, "tune": VAL}
SPLIT_ABBREVIATIONS |= dict.fromkeys(("te", "ts", "tst", "hold-out", "held-out", "heldout"), TEST)
SPLIT_COLUMN_NAME = re.compile(r".*(split|partition).*|(sub)?sets?")
SPLIT_HINT_WORDS = frozenset({"fold", "folds", "kfold", "cv"})
GROUP_WORDS = frozenset(
    {"lesion", "slide", "study", "accession", "exam", "specimen", "wsi", "series", "video"}
    | {"nodule", "eye", "visit", "encounter", "biopsy", "volume", "group"}
)
IDENTIFIER_WORDS = frozenset(
    {"id", "ids", "uid", "uuid", "no", "nr", "num", "number", "code", "key", "identifier", "ref"}
)
# Words of columns that describe a sample, and neither label nor identify it.
METADATA_WORDS = frozenset(
    {"age", "sex", "gender", "male", "female", "race", "ethnicity", "weight", "height", "bmi"}
    | {"date", "time", "timestamp", "year", "birth", "dob", "site", "center", "centre", "source"}
    | {"scanner", "device", "manufacturer", "modality", "view", "position", "laterality", "side"}
    | {"frontal", "lateral", "ap", "pa", "width", "size", "spacing", "x", "y", "w", "h", "z"}
    | {"xmin", "xmax", "ymin", "ymax", "coord", "rows", "columns", "slice", "frame", "count"}
    | {"note", "notes", "comment", "comments", "remarks", "unnamed", "index", "url", "license"}
    | {"fold", "kfold", "smoker", "smoke", "localization", "location", "magnification", "icd"}
    | {"rad", "rater", "reader", "annotator", "quality", "dataset", "diameter", "area", "split"}
)
UNKNOWN_IDENTIFIERS = frozenset(
    {"unknown", "anonymous", "anon", "none", "null", "nan", "na", "n/a", "-", "?", "-1"}
)
ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?(E\+\d+|e\+\d\d)")
MIN_GROUP_COUNT = 5
MIN_UNNAMED_GROUP_COUNT = 8


class Groups(NamedTuple):
    """The columns that group rows, whether they denote patients, and each row's identifier."""

    columns: list[Column]
    are_patients: bool
    identifiers: Identifiers


def is_metadata(column: Column) -> bool:
    """Return whether the name of `column` is empty, or like `age` or `x_min`."""
    return not column.name or not column.words.isdisjoint(METADATA_WORDS)


def is_metadata_flag(column: Column) -> bool:
    """Return whether the name is like `is_male`, and unlike `Age-related degeneration` or `H`."""
    words = {word for word in column.words if word.isalpha()} - {"is", "has", "patient"}
    return not column.name or (len(column.name) > 1 and bool(words) and words <= METADATA_WORDS)


def is_boolean(column: Column) -> bool:
    """Return whether all values of `column` are like `0` and `1`, or `yes` and `no`."""
    return bool(column.value_counts) and all(
        parse_indicator(value) in (0, 1) for value in column.value_counts
    )


def find_split_columns(table: Table, columns: list[Column], requested: str | None) -> list[Column]:
    """Return the `requested` column, or those of `columns` that state a split."""
    if requested is not None:
        return [] if requested == "none" else [table.get_column(requested, "split_column")]
    by_value = [column for column in columns if _has_split_values(column)]
    named = [
        column
        for column in columns
        if column.value_counts and SPLIT_COLUMN_NAME.fullmatch(column.key)
    ]
    flags = [column for column in columns if _get_flagged_split(column) is not None]
    return [column for column in named if column in by_value] or by_value or flags or named[:1]


def parse_splits(table: Table, columns: list[Column]) -> np.ndarray:
    """Return each row's split index from one column of names, or from flags such as `is_test`.

    Raises:
        InputError: If a value is not a split, or the columns disagree.
    """
    flagged_splits = [_get_flagged_split(column) for column in columns]
    if None not in flagged_splits:
        splits = np.full(len(table.locations), TEST if TRAIN in flagged_splits else TRAIN)
        for column, split in zip(columns, flagged_splits, strict=True):
            splits[[parse_indicator(cell) == 1 for cell in column.cells]] = split
        return splits
    results = []
    for column in columns:
        table.check_spreadsheet_errors(column)
        table.check_cells(
            column,
            lambda cell: _parse_split_cell(cell) is None,
            "the split must be train, val or test. To ignore the column, set --split-column none",
        )
        indices = {value: _parse_split_cell(value) for value in column.value_counts}
        results.append([indices[cell] for cell in column.cells])
    if any(result != results[0] for result in results):
        names = " and ".join(f"'{column.name}'" for column in columns)
        raise InputError(
            f"{table.path}: the columns {names} state different splits. "
            "Select one with `split_column` (--split-column)."
        )
    return np.array(results[0])


def find_named_groups(table: Table, columns: list[Column], requested: str | None) -> Groups | None:
    """Return the `requested` group column, or those whose names denote an identifier.

    A patient column takes precedence. Lesion, slide or study columns group its empty rows.
    """
    if requested is not None:
        if requested == "none":
            return None
        column = table.get_column(requested, "group_column")
        return Groups([column], True, parse_identifiers(table, column))
    patient_columns = [column for column in columns if _is_identifier(column, PATIENT_WORDS)]
    others = [column for column in columns if _is_identifier(column, GROUP_WORDS)]
    others = [column for column in others if column not in patient_columns]
    if not patient_columns:
        return Groups(others, False, _link_columns(table, others)) if others else None
    patients = _link_columns(table, patient_columns)
    if all(patients) or not others:
        return Groups(patient_columns, True, patients)
    fallback = [name and f"{others[0].key} {name}" for name in _link_columns(table, others)]
    incomplete = {name for name, patient in zip(fallback, patients, strict=True) if not patient}
    fallback = [name if name in incomplete else None for name in fallback]
    return Groups(patient_columns + others, True, merge_identifiers(patients, fallback))


def find_unnamed_groups(
    table: Table, columns: list[Column], paths: Sequence[str], splits: np.ndarray | None
) -> Groups | None:
    """Return the coarsest column whose values alone look like identifiers, and fit `splits`."""
    candidates = [
        column for column in columns if has_repeated_identifiers(column, paths, strict=True)
    ]
    for column in sorted(candidates, key=lambda column: len(column.value_counts)):
        identifiers = parse_identifiers(table, column)
        if splits is None or not find_leaks(link_groups(identifiers), splits):
            return Groups([column], False, identifiers)
    return None


def has_repeated_identifiers(column: Column, paths: Sequence[str], strict: bool) -> bool:
    """Return whether `column` has many codes or integers, which several files share.

    With `strict`, small integers count only if they occur in runs, as in a sorted patient list.
    """
    if is_metadata(column) or len(column.value_counts) < MIN_UNNAMED_GROUP_COUNT:
        return False
    pairs = {pair for pair in zip(column.cells, paths, strict=True) if pair[0]}
    if len(pairs) < 1.1 * len(column.value_counts):
        return False
    if column.get_fraction(re.compile(r"\d+(\.0)?").fullmatch) < 0.9:
        return column.get_fraction(_is_code) >= 0.9
    run_count = sum(bool(value) for value, _ in itertools.groupby(column.cells))
    return (
        not strict
        or not column.words.isdisjoint(IDENTIFIER_WORDS)
        or run_count < 1.5 * len(column.value_counts)
        or min(map(len, column.value_counts)) >= 4
    )


def describe_unused_column(
    column: Column, paths: Sequence[str], has_groups: bool, has_splits: bool
) -> str | None:
    """Return a warning if the unused `column` resembles a split or an identifier."""
    subject = f"The column '{column.name}' ({column.examples})"
    resembles_split = column.words & SPLIT_HINT_WORDS or column.get_fraction(parse_split) > 0.1
    if not has_splits and column.value_counts and resembles_split:
        return f"{subject} is not used: --split-column needs the values train, val and test."
    is_named = column.words & (PATIENT_WORDS | GROUP_WORDS) and not is_metadata(column)
    is_repeated = 0 < len(column.value_counts) < column.value_counts.total()
    if not has_groups and (
        (is_named and is_repeated) or has_repeated_identifiers(column, paths, strict=False)
    ):
        return f"{subject} is not used. If it identifies patients, set --group-column."
    return None


def check_identifiers(table: Table, column: Column) -> None:
    """Raise `InputError` if a spreadsheet has rounded an identifier or replaced it by an error."""
    table.check_spreadsheet_errors(column)
    table.check_cells(column, ROUNDED_NUMBER.fullmatch, "a spreadsheet has rounded the identifier")


def parse_identifiers(table: Table, column: Column) -> Identifiers:
    """Return the checked and normalised identifiers in `column`, with `None` for unknown ones."""
    check_identifiers(table, column)
    # pandas writes the integers of a column with empty cells as `12.0`.
    cells = [cell[:-2] if re.fullmatch(r"\d+\.0", cell) else cell for cell in column.cells]
    return [None if name in UNKNOWN_IDENTIFIERS else name for name in normalize_identifiers(cells)]


def _parse_split_cell(cell: str) -> int | None:
    split = parse_split(cell)
    return SPLIT_ABBREVIATIONS.get(cell.lower()) if split is None else split


def _has_split_values(column: Column) -> bool:
    if len(column.value_counts) > 12:
        return False
    splits = {_parse_split_cell(value) for value in column.value_counts} - {None}
    is_exact = all(value.lower() in SPLIT_WORDS for value in column.value_counts)
    fraction = column.get_fraction(lambda cell: _parse_split_cell(cell) is not None)
    return fraction > 0.5 and (len(splits) > 1 or is_exact)


def _get_flagged_split(column: Column) -> int | None:
    """Return the split that a Boolean column such as `is_test` selects."""
    words = column.words - {"is", "in", "for", "use", "set", "flag", "data", "split"}
    if len(words) != 1 or not is_boolean(column):
        return None
    return SPLIT_WORDS.get(min(words))


def _is_code(cell: str) -> bool:
    """Return whether `cell` is like `P017` or a UID, as opposed to a date, a number or prose."""
    is_number_or_date = re.fullmatch(r"-?[\d]+([.,]\d+)?|\d{1,4}([-/.])\d\d?\2\d{1,4}.*", cell)
    return bool(re.search(r"\d", cell)) and cell.count(" ") <= 1 and not is_number_or_date


def _is_identifier(column: Column, keywords: frozenset[str]) -> bool:
    """Return whether `column` is named after one of `keywords`, with values that fit."""
    endings = "|".join(IDENTIFIER_WORDS)
    names = "|".join(keywords)
    is_exact = re.fullmatch(rf"({names})(s|name|(instance)?({endings}))?", column.key)
    if not column.value_counts or not (
        is_exact or (column.words & keywords and not is_metadata(column))
    ):
        return False
    has_id_name = re.search(rf"({endings})$", column.key)
    if is_boolean(column) and not has_id_name:
        return False
    if is_exact and (keywords is PATIENT_WORDS or column.key.startswith("slide")):
        # `case` can also hold `case` and `control`.
        return (
            bool(has_id_name)
            or len(column.value_counts) > 2
            or len(column.cells) < 10
            or _has_digits(column)
        )
    if len(column.value_counts) < MIN_GROUP_COUNT:
        return False
    if has_id_name:
        return True
    return _has_digits(column) and (
        column.get_fraction(_is_code) > 0.9
        or (bool(is_exact) and len(column.value_counts) >= MIN_UNNAMED_GROUP_COUNT)
    )


def _has_digits(column: Column) -> bool:
    return column.get_fraction(re.compile(r"\d").search) > 0.9


def _link_columns(table: Table, columns: list[Column]) -> Identifiers:
    """Return identifiers that link the rows that share a value in any of `columns`."""
    first, *others = sorted(columns, key=lambda column: len(column.value_counts))
    identifiers = parse_identifiers(table, first)
    for column in others:
        names = [name and f"{column.key} {name}" for name in parse_identifiers(table, column)]
        identifiers = merge_identifiers(identifiers, names)
    return identifiers
