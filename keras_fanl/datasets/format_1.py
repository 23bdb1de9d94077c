"""Rebuild the dataset of a run of format version 1, which did not store its splits.

The listing, class order, patient and split rules here are those of keras-fanl 0.1.0, and must
not change. The caller verifies the result against the run's SHA-256, so input validation is
limited to what is needed to fail with an `InputError`.
"""

import csv
import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_fanl.datasets.arrays import resolve_task
from keras_fanl.datasets.collection import build_dataset
from keras_fanl.datasets.dataset import Dataset, Reading
from keras_fanl.datasets.pixels import decode_files
from keras_fanl.datasets.samples import Provenance, SampleMetadata, SampleTable
from keras_fanl.datasets.sources import load, qualify_source
from keras_fanl.datasets.splitting import (
    TEST,
    TRAIN,
    VAL,
    generate_splits,
    get_split_indices,
    link_groups,
)
from keras_fanl_runtime.arrays import compute_fingerprints
from keras_fanl_runtime.decoding import FORMAT_1_RULE
from keras_fanl_runtime.discovery import iter_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.names import normalize_name
from keras_fanl_runtime.listing.rows import read_rows

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
COLUMN_NAMES = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imagefile"),
    "label": ("label", "class", "classname", "diagnosis", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "patient": ("patient", "patientid", "subject", "subjectid", "case", "caseid"),
    "slide": ("slide", "slideid"),
}
COLUMN_ROLES = {name: role for role, names in COLUMN_NAMES.items() for name in names}
MAX_TITLE_ROWS = 50


class _Entry(NamedTuple):
    path: str
    label: str
    split: int | None
    patient: str | None


def load_format_1(source: str, reading: Reading, cache: Path | None) -> Dataset:
    """Load `source` exactly as keras-fanl 0.1.0 loaded it for training.

    Args:
        source: The `source` that the run stores: a built-in name or an absolute path.
        reading: The run's reading options.
        cache: The directory from which data over 1 GiB is memory-mapped.

    Returns:
        A dataset with metadata. Its `sha256` equals the run's if the data is unchanged.

    Raises:
        InputError: If `source` no longer exists or is no longer valid.
    """
    path = Path(source)
    is_manifest = path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES
    if path.is_absolute() and (path.is_dir() or is_manifest):
        return replace(_load_files(path, reading, cache), source=source)
    dataset = load(qualify_source(source), None, replace(reading, fold=None), cache=cache)
    if reading.fold is None:
        return dataset
    parts = dataset.splits.values()
    groups = link_groups([key for part in parts for key in compute_fingerprints(part.images)])
    labels = np.concatenate([part.labels for part in parts])
    splits, generated = generate_splits(labels, groups, None, reading.fold, reading.split_seed)
    return replace(dataset.resplit(get_split_indices(splits)), generated_splits=generated)


def _load_files(path: Path, reading: Reading, cache: Path | None) -> Dataset:
    entries = _list_directory(path) if path.is_dir() else _read_manifest(path)
    if not entries:
        raise InputError(f"{path} no longer lists any image.")
    paths = [entry.path for entry in entries]
    decoded = decode_files(paths, reading, None, cache, rule=FORMAT_1_RULE)
    if reading.group_by == "none":
        patients: list[str | None] = [None] * len(entries)
    else:
        listed = [entry.patient for entry in entries]
        if reading.group_by:
            root = path if path.is_dir() else path.parent
            listed = [_match_patient(reading.group_by, file, root) for file in paths]
        names = (name or header for name, header in zip(listed, decoded.patient_ids, strict=True))
        patients = [name and normalize_name(name) for name in names]

    class_names = _collect_class_names([entry.label for entry in entries])
    class_indices = {key: index for index, key in enumerate(class_names)}
    labels = np.array([class_indices[normalize_name(entry.label)] for entry in entries])
    groups = link_groups(patients, compute_fingerprints(decoded.images))
    given = None if entries[0].split is None else np.array([entry.split for entry in entries])
    splits, generated = generate_splits(labels, groups, given, reading.fold, reading.split_seed)
    table = SampleTable(
        name=path.name,
        class_names=tuple(class_names.values()),
        task=resolve_task(path.name, None, False, len(class_names)),
        input_shape=decoded.input_format.shape,
        labels=labels,
        metadata=SampleMetadata.from_sequences(decoded.fingerprints, patients, paths),
        split_indices=get_split_indices(splits),
        generated_splits=generated,
        provenance=Provenance() if path.is_dir() else _read_provenance(path),
    )
    return build_dataset(table, decoded)


def _read_provenance(manifest: Path) -> Provenance:
    """Return the columns of `manifest`, unless only version 0.1.0's rules can read it."""
    try:
        rows = read_rows(manifest, None, None, volumes=False, allow_missing=True)
    except InputError:
        return Provenance()
    return Provenance(manifest=rows.table, manifest_paths=rows.paths)


def _list_directory(directory: Path) -> list[_Entry]:
    """List `[SPLIT/]CLASS/[PATIENT/]IMAGE`."""
    entries: list[_Entry] = []
    for path in iter_image_files(str(directory), rule=FORMAT_1_RULE):
        levels = list(Path(path).relative_to(directory).parts[:-1])
        split = SPLIT_NAMES.get(normalize_name(levels[0])) if levels else None
        if split is not None:
            del levels[0]
        if not levels or (entries and (split is None) != (entries[0].split is None)):
            raise InputError(f"{path} does not match the layout [SPLIT/]CLASS/[PATIENT/]IMAGE.")
        entries.append(_Entry(path, levels[0], split, levels[1] if len(levels) > 1 else None))
    if len({entry.patient for entry in entries}) == 1:  # Such as `images/` in every class
        return [entry._replace(patient=None) for entry in entries]
    return entries


def _read_manifest(path: Path) -> list[_Entry]:
    try:
        header, *rows = _read_rows(path)
        columns = {_get_column_role(cell): index for index, cell in enumerate(header)}
        patient_column = columns.get("patient", columns.get("slide"))
        return [
            _Entry(
                os.path.join(path.parent, row[columns["path"]].replace("\\", "/")),
                row[columns["label"]],
                SPLIT_NAMES[normalize_name(row[columns["split"]])] if "split" in columns else None,
                None if patient_column is None else row[patient_column],
            )
            for row in rows
            if any(row) and row != header
        ]
    except (LookupError, ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a valid manifest of format version 1.") from error


def _read_rows(path: Path) -> list[list[str]]:
    """Return the rows from the first that names a path column and a label column."""
    with path.open(encoding="utf-8-sig") as file:
        lines = file.readlines()
    for start, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for separator in ",;\t|":
            if {"path", "label"} <= set(map(_get_column_role, line.split(separator))):
                reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
                return [[cell.strip() for cell in row] for row in reader]
    return []


def _get_column_role(cell: str) -> str | None:
    name = re.sub(r"[\W_]", "", normalize_name(cell))
    return COLUMN_ROLES.get(name) or COLUMN_ROLES.get(name.removesuffix("s"))


def _match_patient(pattern: str, path: str, root: Path) -> str | None:
    match = re.search(pattern, os.path.relpath(path, root).replace(os.sep, "/"))
    return match[min(match.re.groups, 1)] if match else None


def _collect_class_names(labels: list[str]) -> dict[str, str]:
    """Return each class's most frequent spelling by normalised name, in label order."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(normalize_name(label), unicodedata.normalize("NFC", label.strip()))
    order = sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))
    return {key: names[key] for key in order}
