"""Write a dataset's samples as a manifest that loads as the same dataset."""

import csv
import re
from pathlib import Path

from keras_fanl.datasets.classes import sort_classes
from keras_fanl.datasets.samples import SampleTable, format_groups
from keras_fanl_runtime.listing.cells import escape_cell
from keras_fanl_runtime.listing.rows import (
    INDICATOR_PREFIX,
    LABEL_INDEX_COLUMN,
    SAMPLE_COLUMNS,
)
from keras_fanl_runtime.tasks import MISSING_LABEL, Task

PLAIN_CLASS_NAME = re.compile(
    r"(?!(nan?|null|-?inf|[-.])$)[\w.-]+( [^\W\d][\w.-]*)*", re.IGNORECASE
)


def write_manifest(table: SampleTable, path: Path) -> None:
    """Write one CSV row for each sample, with absolute paths.

    The columns are `SAMPLE_COLUMNS`. Multi-label data also gets a `label:NAME` indicator for
    each finding. Other data gets `label_index` if the names alone would not restore the classes.
    """
    columns: dict[str, list[str]] = {name: [] for name in SAMPLE_COLUMNS}
    columns["file"] = list(map(table.get_sample_name, range(len(table.labels))))
    columns |= _format_labels(table)
    columns["split"] = table.split_names.tolist()
    columns["group"] = format_groups(table.metadata.patients, table.provenance)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(escape_cell, row) for row in zip(*columns.values(), strict=True))


def _format_labels(table: SampleTable) -> dict[str, list[str]]:
    names = table.class_names
    if table.task.is_multi_label:
        findings = ([names[index] for index in (row == 1).nonzero()[0]] for row in table.labels)
        columns = {"label": list(map("|".join, findings))}
        for name, values in zip(names, table.labels.T.tolist(), strict=True):
            cells = ["" if value == MISSING_LABEL else str(value) for value in values]
            columns[INDICATOR_PREFIX + name] = cells
        return columns
    columns = {"label": [names[label] for label in table.labels]}
    is_sorted = sort_classes(names) == list(range(len(names)))
    is_plain = all(map(PLAIN_CLASS_NAME.fullmatch, names))
    if table.task is Task.ORDINAL or not is_sorted or not is_plain:
        columns[LABEL_INDEX_COLUMN] = list(map(str, table.labels))
    return columns
