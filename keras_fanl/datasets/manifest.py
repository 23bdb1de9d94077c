"""List the images of a CSV or Excel manifest, with their labels, splits and patients."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_fanl.datasets.dataset import Reading
from keras_fanl.datasets.label_columns import (
    find_label_columns,
    get_requested_columns,
    parse_labels,
)
from keras_fanl.datasets.listing import HeaderPolicy, Listing
from keras_fanl.datasets.samples import Provenance
from keras_fanl_runtime.listing import columns as table_columns
from keras_fanl_runtime.listing.cells import Column, Table
from keras_fanl_runtime.listing.columns import Groups
from keras_fanl_runtime.listing.patients import index_spellings
from keras_fanl_runtime.listing.rows import (
    LABEL_INDEX_COLUMN,
    find_groups,
    is_export,
    read_rows,
)
from keras_fanl_runtime.tasks import Task


def read_manifest(
    path: Path,
    reading: Reading = Reading(),  # noqa: B008 (immutable)
    task: str | None = None,
) -> Listing:
    """List the labelled images of a manifest. A file that has several rows is one sample.

    Args:
        path: A CSV file or a workbook.
        reading: Overrides of the detected columns, and the image directory.
        task: The requested task, which settles how ambiguous labels are read.

    Raises:
        InputError: If a file is missing, a cell is invalid, rows conflict, or the role of a
            column is ambiguous.
    """
    rows = read_rows(
        path,
        reading.path_column,
        reading.image_directory,
        volumes=reading.reads_volumes,
        allow_missing=False,
    )
    table, paths = rows.table, rows.paths
    roles: dict[Column, str] = {rows.path_column: "path"} if rows.path_column else {}

    def get_unused_columns() -> list[Column]:
        return [column for column in table.columns if column not in roles]

    label_columns = []
    if reading.label_column:
        label_columns = get_requested_columns(table, reading.label_column)
        roles |= dict.fromkeys(label_columns, "label")
    if reading.group_column not in (None, "none"):
        roles[table.get_column(reading.group_column or "", "group_column")] = "patient"
    split_columns = table_columns.find_split_columns(
        table, get_unused_columns(), reading.split_column
    )
    roles |= dict.fromkeys(split_columns, "split")
    splits = table_columns.parse_splits(table, split_columns) if split_columns else None
    groups = (
        None if reading.group_by else find_groups(table, get_unused_columns(), reading.group_column)
    )
    roles |= dict.fromkeys(groups.columns if groups else (), "group")
    class_order: Sequence[str] | None = reading.class_order
    if index_column := _get_label_index_column(table, reading):
        roles[index_column] = "class order"
        class_order = class_order or _get_exported_class_order(table, index_column)
        task = task or Task.MULTI_CLASS
    label_columns = label_columns or find_label_columns(table, get_unused_columns())
    roles |= dict.fromkeys(label_columns, "label")
    labels = parse_labels(table, label_columns, class_order, task)

    detects_groups = reading.group_column is None and reading.group_by is None
    if groups is None and detects_groups and not is_export(table):
        groups = table_columns.find_unnamed_groups(table, get_unused_columns(), paths, splits)
    if groups:
        roles |= dict.fromkeys(groups.columns, "patient" if groups.are_patients else "group")
    has_splits = splits is not None or reading.split_column is not None
    warnings = [labels.warning] + [
        table_columns.describe_unused_column(
            column, paths, bool(groups) or not detects_groups, has_splits
        )
        for column in get_unused_columns()
    ]
    if groups and not is_export(table) and (count := groups.identifiers.count(None)):
        warnings.append(
            f"{count:,} rows have no identifier in '{groups.columns[0].name}', so each is treated "
            "as a separate patient."
        )
    listing = Listing(
        paths=paths,
        labels=labels.values,
        class_names=labels.class_names,
        splits=splits,
        patients=groups.identifiers if groups else rows.directories,
        header_policy=_get_header_policy(table, groups, reading),
        provenance=Provenance(
            roles=_describe_roles(table, roles),
            skipped=rows.skipped,
            warnings=list(filter(None, warnings)),
            lists_findings=labels.lists_findings,
            patient_aliases=index_spellings(groups.columns[0].cells if groups else ()),
            manifest=table,
            manifest_paths=paths,
        ),
    )
    return _merge_repeated_files(table, listing, task)


def _get_label_index_column(table: Table, reading: Reading) -> Column | None:
    is_default = is_export(table) and not reading.label_column
    return table.find_column(LABEL_INDEX_COLUMN) if is_default else None


def _get_exported_class_order(table: Table, index_column: Column) -> list[str]:
    table.check_cells(index_column, lambda cell: not cell.isdecimal(), "expected a class index")
    names = table.get_column("label", "label_column").cells
    indices = dict(zip(reversed(names), map(int, reversed(index_column.cells)), strict=True))
    return sorted(indices, key=indices.__getitem__)


def _get_header_policy(table: Table, groups: Groups | None, reading: Reading) -> HeaderPolicy:
    if reading.group_column == "none":
        return HeaderPolicy.IGNORE
    if groups and is_export(table) and not groups.columns[0].value_counts:
        return HeaderPolicy.IGNORE  # The exported dataset was split by image.
    return HeaderPolicy.FALLBACK if groups and groups.are_patients else HeaderPolicy.MERGE


def _describe_roles(table: Table, roles: dict[Column, str]) -> dict[str, str]:
    return {f"column '{column.name}'": roles.get(column, "ignored") for column in table.columns}


def _merge_repeated_files(table: Table, listing: Listing, task: str | None) -> Listing:
    """Keep one row for each file, as tables with one row for each bounding box need."""
    first_rows: dict[str, int] = {}
    firsts = np.array([first_rows.setdefault(path, row) for row, path in enumerate(listing.paths)])
    if len(first_rows) == len(firsts):
        return listing
    values = listing.labels
    if task == Task.MULTI_LABEL:  # A finding is positive if any of the file's rows has it.
        values = values.copy()
        np.maximum.at(values, firsts, listing.labels)
        values = values[firsts]
    hint = " If an image can have several findings, set --task multi-label."
    attributes: list[tuple[str, Sequence[object] | np.ndarray | None, str]] = [
        ("labels", values, hint),
        ("splits", listing.splits, ""),
        ("patients", listing.patients, " Select the patient column with --group-column."),
    ]
    for name, attribute, advice in attributes:
        array = np.asarray(attribute if attribute is not None else firsts).reshape(len(firsts), -1)
        if len(conflicts := np.flatnonzero((array != array[firsts]).any(axis=1))):
            row, first = int(conflicts[0]), int(firsts[conflicts[0]])
            raise table.make_error(
                row,
                f"{listing.paths[row]} has conflicting {name} here and in "
                f"{table.locations[first]} ({len(set(firsts[conflicts])):,} such files).{advice}",
            )
    kept = list(first_rows.values())
    return replace(
        listing,
        paths=list(first_rows),
        labels=values[kept],
        splits=None if listing.splits is None else listing.splits[kept],
        patients=[listing.patients[row] for row in kept],
    )
