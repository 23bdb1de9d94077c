"""Find a manifest's label columns, and encode their values."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_fanl.datasets.arrays import is_one_hot
from keras_fanl.datasets.classes import apply_class_order, encode_labels
from keras_fanl.datasets.dataset import MAX_CLASSES
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.cells import Column, Table, parse_indicator
from keras_fanl_runtime.listing.columns import (
    MIN_UNNAMED_GROUP_COUNT,
    is_metadata,
    is_metadata_flag,
)
from keras_fanl_runtime.listing.names import normalize_name, parse_number
from keras_fanl_runtime.listing.rows import INDICATOR_PREFIX
from keras_fanl_runtime.tasks import MISSING_LABEL, Task

PRIMARY_LABEL_NAME = re.compile(r"(label|class|classname|diagnosis|category|target)s?")
LABEL_NAME = re.compile(
    r"(label|class(es)?|diagnosis|diagnoses|category|target|dx|diagnostic|finding|groundtruth)"
    r"(label|name|id|idx|index|code)?s?"
)
LABEL_WORDS = frozenset(
    {"label", "labels", "class", "diagnosis", "category", "target", "finding", "findings", "grade"}
    | {"level", "stage", "severity", "outcome", "pathology", "disease", "condition", "result"}
    | {"tumor", "tumour", "cancer", "malignant", "malignancy", "tags"}
)
MISSING_CLASS_NAMES = frozenset({"nan", "n/a", "null", "<na>", "?"})
MISSING_NUMBERS = frozenset({"na", "inf", "-inf", "-", "."})  # Only beside numeric classes
NO_FINDING = frozenset({"no finding", "no findings", "no_finding", "none"})
MIN_INDICATOR_FRACTION = 0.8
MIN_EVIDENT_FINDINGS = 5
NEARLY_ONE_HOT_FRACTION = 0.95


class Labels(NamedTuple):
    """The label of each of N rows.

    Attributes:
        values: Class indices of shape (N,), or indicators of shape (N, classes).
        class_names: The classes in label order.
        lists_findings: As in `Provenance`.
        warning: A decision that the user should verify.
    """

    values: np.ndarray
    class_names: tuple[str, ...]
    lists_findings: bool = False
    warning: str | None = None


def get_requested_columns(table: Table, requested: str) -> list[Column]:
    """Return the column called `requested`, or the columns that it joins with commas."""
    if column := table.find_column(requested):
        return [column]
    return [table.get_column(name.strip(), "label_column") for name in requested.split(",")]


def find_label_columns(table: Table, columns: list[Column]) -> list[Column]:
    """Return the one of `columns` that holds the labels, or those that indicate a class each.

    Raises:
        InputError: If there is no candidate, or there are several.
    """
    if prefixed := [column for column in columns if column.name.startswith(INDICATOR_PREFIX)]:
        return prefixed
    indicators = _find_indicator_columns([c for c in columns if not is_metadata_flag(c)])
    named = [column for column in columns if LABEL_NAME.fullmatch(column.key)]
    if indicators:  # Beside them, a column such as `findings` may hold the report's text.
        named = [
            column for column in named if len(column.value_counts) <= max(len(column.cells) / 2, 10)
        ]
    primary = [column for column in named if PRIMARY_LABEL_NAME.fullmatch(column.key)]
    if len(primary) == 1 and primary[0].value_counts:
        named = [column for column in named if _are_equivalent(column, primary[0])]
    if named:
        return [_select_equivalent(table, [c for c in named if c.value_counts] or named[:1])]
    described = [column for column in columns if not is_metadata(column)]
    categorical = [c for c in described if c not in indicators and _is_categorical(c)]
    hinted = [column for column in categorical if column.words & LABEL_WORDS]
    if indicators:
        alternatives = hinted or [column for column in categorical if _has_few_values(column)]
        is_evident = len(indicators) >= MIN_EVIDENT_FINDINGS and not hinted
        if not alternatives or is_evident or is_one_hot(_parse_indicators(indicators) == 1).all():
            return indicators
        raise _make_ambiguity_error(table, indicators + alternatives)
    candidates = hinted or list(filter(_has_few_values, categorical)) or categorical
    if not candidates and len(table.columns) == 2:  # The only column beside the paths
        candidates = [c for c in columns if len(c.value_counts) == 1 or _is_categorical(c)]
    if not candidates:
        raise InputError(
            f"{table.path} has no label column. Select one with `label_column` (--label-column). "
            f"Its columns are: {', '.join(column.name for column in table.columns)}"
        )
    return [_select_equivalent(table, candidates)]


def parse_labels(
    table: Table, columns: list[Column], class_order: Sequence[str] | None, task: str | None
) -> Labels:
    """Encode one label column, or several indicator columns.

    Raises:
        InputError: If a cell is invalid, or the labels do not determine the task.
    """
    for column in columns:
        table.check_spreadsheet_errors(column)
    if len(columns) > 1 or columns[0].name.startswith(INDICATOR_PREFIX):
        return _parse_indicator_labels(table, columns, class_order, task)
    (column,) = columns
    if task in (None, Task.MULTI_LABEL) and (findings := _split_findings(column, task)):
        return _encode_findings(column, findings, class_order)
    table.check_cells(column, lambda cell: not cell, "the label is empty")
    is_numeric = sum(parse_number(cell) is not None for cell in column.value_counts) > 1
    missing_names = MISSING_CLASS_NAMES | MISSING_NUMBERS if is_numeric else MISSING_CLASS_NAMES
    missing_names = missing_names.difference(map(normalize_name, class_order or ()))
    table.check_cells(
        column,
        lambda cell: cell.lower() in missing_names,
        "the label is a missing value. If it is a class, list it in --class-order",
    )
    return Labels(*encode_labels(column.cells, class_order, task))


def _is_categorical(column: Column) -> bool:
    if not 1 < len(column.value_counts) <= min(max(len(column.cells) / 2, 2), MAX_CLASSES):
        return False
    return column.value_counts.total() > len(column.cells) / 2


def _has_few_values(column: Column) -> bool:
    """Return whether `column` is unlike an identifier or a measurement."""
    has_digits = column.get_fraction(re.compile(r"\d").search) > 0.5
    return not has_digits or len(column.value_counts) < MIN_UNNAMED_GROUP_COUNT


def _find_indicator_columns(columns: list[Column]) -> list[Column]:
    """Return the columns of zeros and ones, if there are several. Stray values are tolerated."""
    positions = [
        index
        for index, column in enumerate(columns)
        if column.get_fraction(lambda cell: parse_indicator(cell) is not None)
        >= MIN_INDICATOR_FRACTION
    ]
    if len(positions) < 2:
        return []
    # An empty column among the findings is a finding without any label.
    span = range(positions[0], positions[-1] + 1)
    return [
        columns[index] for index in span if index in positions or not columns[index].value_counts
    ]


def _are_equivalent(first: Column, second: Column) -> bool:
    return first.determines_column(second) and second.determines_column(first)


def _select_equivalent(table: Table, columns: list[Column]) -> Column:
    """Return the column with class names, if all of `columns` encode the same classes."""
    if not all(_are_equivalent(columns[0], other) for other in columns[1:]):
        raise _make_ambiguity_error(table, columns)
    return min(columns, key=lambda c: c.get_fraction(lambda v: parse_number(v) is not None))


def _make_ambiguity_error(table: Table, columns: list[Column]) -> InputError:
    listed = "".join(f"\n  '{column.name}' ({column.examples})" for column in columns)
    return InputError(
        f"{table.path}: several columns could hold the labels:{listed}\nSelect one with "
        "`label_column` (--label-column), or several indicator columns joined by commas."
    )


def _parse_indicators(columns: list[Column]) -> np.ndarray:
    codes = {cell: parse_indicator(cell) for column in columns for cell in set(column.cells)}
    codes |= {cell: MISSING_LABEL for cell, code in codes.items() if code is None}
    return np.array([[codes[cell] for cell in column.cells] for column in columns], np.int64).T


def _parse_indicator_labels(
    table: Table, columns: list[Column], class_order: Sequence[str] | None, task: str | None
) -> Labels:
    for column in columns:
        table.check_cells(
            column,
            lambda cell: parse_indicator(cell) is None,
            "an indicator must be 1, 0, -1 or empty. Select the label columns with --label-column",
        )
    is_prefixed = columns[0].name.startswith(INDICATOR_PREFIX)
    names = [column.name.removeprefix(INDICATOR_PREFIX) for column in columns]
    if len(set(map(normalize_name, names))) < len(names):
        raise InputError(f"{table.path}: the label columns must have distinct names: {names}")
    order = apply_class_order(names, class_order) if class_order else range(len(names))
    class_names = tuple(names[index] for index in order)
    indicators, warning = _parse_indicators([columns[index] for index in order]), None
    others = {
        cell for column in columns for cell in set(column.cells) if parse_indicator(cell) != 1
    }
    if not is_prefixed and (others == {""} or set(map(parse_number, others)) == {-1}):
        indicators = np.maximum(indicators, 0)
        warning = f"The label columns contain no 0, so '{min(others)}' is read as negative."
    if is_prefixed or task == Task.MULTI_LABEL:
        return Labels(indicators, class_names, warning=warning)

    is_single = is_one_hot(indicators)
    if is_single.all():
        return Labels(indicators.argmax(axis=1), class_names)
    if task is not None or is_single.mean() >= NEARLY_ONE_HOT_FRACTION:
        raise table.make_error(
            int(np.argmin(is_single)),
            f"one-hot labels need a single 1 and otherwise 0, but {np.sum(~is_single):,} of "
            f"{len(is_single):,} rows differ. Correct them, or set --task multi-label.",
        )
    return Labels(indicators, class_names, warning=warning)


def _split_findings(column: Column, task: str | None) -> dict[str, list[str]] | None:
    """Return the findings in each distinct cell, or `None` if each cell is one class name."""
    cells = list(column.value_counts)
    if cells and all(re.fullmatch(r"\[.*\]", cell) for cell in cells):  # Python or JSON lists
        lists = {cell: [item.strip(" '\"") for item in cell[1:-1].split(",")] for cell in cells}
        if not all(re.fullmatch(r"\[[\d.]+, ?[\d.]+\]", cell) for cell in cells):  # Not intervals
            return lists
    names = set(map(normalize_name, cells))
    are_numbers = all(parse_number(cell) is not None for cell in cells)
    are_integers = all(re.fullmatch(r"[\d ]+", cell) for cell in cells)
    if task == Task.MULTI_LABEL:
        separators = "|;,+/ "
    else:
        separators = "|;" if are_numbers else "|;, " if are_integers else "|;,"
    for separator in separators:
        findings = {cell: [part.strip() for part in cell.split(separator)] for cell in cells}
        combined = [parts for parts in findings.values() if len(list(filter(None, parts))) > 1]
        if not combined:
            continue
        # The parts must occur on their own, unlike those of `carcinoma, ductal`.
        counts = Counter(normalize_name(part) for parts in combined for part in parts)
        is_evident = sum(name in names for name in counts) > len(counts) / 2
        is_requested = task == Task.MULTI_LABEL and separator in ";,"
        is_recurring = separator == ";" and max(counts.values()) > 1
        if separator == "|" or is_evident or is_requested or is_recurring:
            return findings
    return {cell: [cell] for cell in cells} if task == Task.MULTI_LABEL else None


def _encode_findings(
    column: Column, findings: dict[str, list[str]], class_order: Sequence[str] | None
) -> Labels:
    pairs = [
        (row, name)
        for row, cell in enumerate(column.cells)
        for name in findings.get(cell, ())
        if name and normalize_name(name) not in NO_FINDING | MISSING_CLASS_NAMES
    ]
    classes, class_names = encode_labels([name for _, name in pairs], class_order, None)
    indicators = np.zeros((len(column.cells), len(class_names)), np.int64)
    indicators[[row for row, _ in pairs], classes] = 1
    is_empty = [not cell or cell.lower() in MISSING_CLASS_NAMES for cell in column.cells]
    indicators[is_empty] = MISSING_LABEL
    warning = (
        f"{sum(is_empty):,} rows have no value in '{column.name}', so their labels are missing. "
        "Write 'No Finding' for an image without findings."
    )
    return Labels(indicators, class_names, True, warning if any(is_empty) else None)
