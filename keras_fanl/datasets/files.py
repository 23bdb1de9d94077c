"""Load or scan the image files of a directory or a manifest."""

from dataclasses import replace
from pathlib import Path

from keras_fanl.datasets.collection import build_dataset, check_class_count, tabulate_files
from keras_fanl.datasets.dataset import MANIFEST_OPTIONS, Dataset, Reading
from keras_fanl.datasets.directory import list_directory
from keras_fanl.datasets.listing import HeaderPolicy, Listing
from keras_fanl.datasets.manifest import read_manifest
from keras_fanl.datasets.pixels import decode_files, scan_files
from keras_fanl.datasets.samples import SampleTable
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.listing.patients import (
    Identifiers,
    find_patients_in_paths,
    match_patients,
    merge_identifiers,
)
from keras_fanl_runtime.listing.rows import is_manifest
from keras_fanl_runtime.tasks import Task


def is_file_source(path: Path) -> bool:
    """Return whether `path` is a directory or a manifest."""
    return path.is_dir() or is_manifest(path)


def load_files(
    path: Path, task: str | None, reading: Reading, format: InputFormat | None, cache: Path | None
) -> Dataset:
    """Decode each file that `path` lists. The other arguments are those of `load`."""
    if format is not None:
        # A model's classes are matched by name, so their order is irrelevant.
        task = Task.MULTI_CLASS if task == Task.ORDINAL else task
        reading = replace(reading, volumes=reading.volumes or len(format.shape) == 4)
    listing = list_files(path, task, reading, is_training=format is None)
    decoded = decode_files(listing.paths, reading, format, cache)
    table = tabulate_files(path.resolve().name, listing, decoded, reading, format is None)
    return build_dataset(table, decoded)


def scan_file_source(path: Path, task: str | None, reading: Reading) -> SampleTable:
    """Return the samples that `load_files` would load for training."""
    listing = list_files(path, task, reading, is_training=True)
    decoded = scan_files(listing.paths, reading)
    return tabulate_files(path.resolve().name, listing, decoded, reading, is_training=True)


def list_files(path: Path, task: str | None, reading: Reading, is_training: bool) -> Listing:
    """List the directory or manifest at `path`, with patients from `group_by` if it is set."""
    path = path.absolute()
    if path.is_dir():
        reading.check_unset(MANIFEST_OPTIONS, f"a manifest, but {path} is a directory")
        listing, root = list_directory(path, reading, task), str(path)
    else:
        reading.check_unset(["layout"], f"a directory, but {path} is a manifest")
        listing, root = read_manifest(path, reading, task), str(path.parent)
    check_class_count(path.resolve().name, listing.class_names, is_training)

    listed_roles = listing.provenance.roles.values()
    patients: Identifiers | None = None
    if reading.group_by == "none":
        patients = [None] * len(listing.paths)
    elif reading.group_by:
        patients = match_patients(listing.paths, reading.group_by, root)
    elif listing.header_policy is not HeaderPolicy.IGNORE and "patient" not in listed_roles:
        patients = find_patients_in_paths(listing.paths, root)
        if patients and any(listing.patients):  # Studies or lesions, which belong to the patients
            patients = merge_identifiers(patients, listing.patients)
    if patients is None:
        return listing
    roles = {
        source: "ignored" if role in ("patient", "group") else role
        for source, role in listing.provenance.roles.items()
    }
    if any(patients):
        roles[f"file path ({patients[0]}, ...)"] = "patient"
    return replace(
        listing,
        patients=patients,
        header_policy=HeaderPolicy.FALLBACK if any(patients) else HeaderPolicy.IGNORE,
        provenance=replace(listing.provenance, roles=roles),
    )
