"""Combine a listing with its decoded files into samples and splits."""

from dataclasses import replace

import numpy as np

from keras_fanl.datasets.arrays import resolve_task
from keras_fanl.datasets.dataset import MAX_CLASSES, Dataset, Reading, Split
from keras_fanl.datasets.grouping import combine_identifiers, find_placeholder_id, link_samples
from keras_fanl.datasets.listing import Listing
from keras_fanl.datasets.pixels import DecodedFiles
from keras_fanl.datasets.samples import SampleMetadata, SampleTable
from keras_fanl.datasets.splitting import (
    TEST,
    find_leaks,
    generate_splits,
    get_split_indices,
    link_groups,
)
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.patients import Identifiers, index_spellings, normalize_identifiers


def check_class_count(name: str, class_names: tuple[str, ...], is_training: bool) -> None:
    """Raise `InputError` if the dataset `name` has too few or too many classes."""
    if len(class_names) > MAX_CLASSES or (is_training and len(class_names) < 2):
        raise InputError(
            f"{name} must have 2 to {MAX_CLASSES:,} classes. Received: {len(class_names):,} "
            f"({', '.join(class_names[:3])}). Select the labels with --layout or --label-column."
        )


def tabulate_files(
    name: str, listing: Listing, decoded: DecodedFiles, reading: Reading, is_training: bool
) -> SampleTable:
    """Return the samples of `listing` that were decoded, with their patients and splits.

    Args:
        name: The name of the dataset.
        listing: The listed files.
        decoded: The result of decoding or scanning `listing.paths`.
        reading: How to generate splits.
        is_training: Whether to generate missing splits. If false, samples without a given split
            form the test split.

    Raises:
        InputError: If the given splits share a patient, or there are too few patients to split.
    """
    kept = decoded.kept_indices
    if not len(kept):
        raise InputError(f"{name} contains no image. {': '.join(decoded.skipped[0])}")
    warnings = list(listing.provenance.warnings)
    labels, class_names = listing.labels[kept], listing.class_names
    if labels.ndim == 1:
        present, labels = np.unique(labels, return_inverse=True)
        class_names = tuple(class_names[label] for label in present)
        if is_training and (absent := set(listing.class_names) - set(class_names)):
            warnings.append(f"Classes without an image are omitted: {', '.join(sorted(absent))}.")
    check_class_count(name, class_names, is_training)

    listed = normalize_identifiers([listing.patients[index] for index in kept])
    headers = normalize_identifiers(decoded.patient_ids)
    # Data for evaluation can legitimately consist of a single patient.
    if is_training and (placeholder := find_placeholder_id(headers)):
        if not all(listed):
            warnings.append(
                f"{headers.count(placeholder):,} files share one DICOM PatientID, which is ignored "
                "as a placeholder. If a patient has several images, set --group-by."
            )
        headers = [None if header == placeholder else header for header in headers]
    patients = combine_identifiers(listed, headers, listing.header_policy)
    spellings, pseudonyms = index_spellings(listing.patients), _make_pseudonyms(patients, listed)
    header_roles = {"DICOM PatientID": "patient"} if pseudonyms else {}
    paths = [listing.paths[index] for index in kept]
    metadata = SampleMetadata.from_sequences(decoded.fingerprints, patients, paths)

    splits = None if listing.splits is None else listing.splits[kept]
    if splits is not None and not reading.fold:
        _check_patient_leaks(splits, patients, paths)
    generated: tuple[str, ...] = ()
    if is_training:
        splits, generated = split_samples(name, labels, metadata, splits, reading)
    elif splits is None:
        splits = np.full(len(labels), TEST)
    return SampleTable(
        name=name,
        class_names=class_names,
        task=resolve_task(name, None, labels.ndim == 2, len(class_names)),
        input_shape=decoded.input_format.shape,
        labels=labels,
        metadata=metadata,
        split_indices=get_split_indices(splits),
        generated_splits=generated,
        provenance=replace(
            listing.provenance,
            skipped=[*listing.provenance.skipped, *decoded.skipped],
            warnings=warnings,
            roles={**listing.provenance.roles, **header_roles},
            patient_aliases={**spellings, **listing.provenance.patient_aliases, **pseudonyms},
        ),
    )


def split_samples(
    name: str,
    labels: np.ndarray,
    metadata: SampleMetadata,
    given_splits: np.ndarray | None,
    reading: Reading,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Apply `generate_splits` to groups of patients and identical images.

    Raises:
        InputError: If there are too few patients to fill every generated split.
    """
    groups = link_samples(metadata)
    strata = labels if labels.ndim == 1 else _get_rarest_findings(labels)
    splits, generated = generate_splits(
        strata, groups, given_splits, reading.fold, reading.split_seed
    )
    if any(metadata.patients) and (empty := generated - get_split_indices(splits).keys()):
        raise InputError(
            f"{name} has too few patient groups ({groups.max() + 1}) to fill the {min(empty)} "
            "split. Select the patients with --group-by, --group-column or --layout, or split by "
            "image with --group-by none."
        )
    return splits, generated


def build_dataset(table: SampleTable, decoded: DecodedFiles) -> Dataset:
    """Return the dataset of the samples in `table`, whose pixels are `decoded.images`."""
    pool, indices = Split(decoded.images, table.labels), table.split_indices
    return Dataset(
        name=table.name,
        splits={name: pool.take(index) for name, index in indices.items()},
        class_names=table.class_names,
        task=table.task,
        modality=decoded.modality,
        generated_splits=table.generated_splits,
        file_format=decoded.input_format,
        provenance=table.provenance,
        metadata={name: table.metadata.take(index) for name, index in indices.items()},
    )


def _make_pseudonyms(patients: Identifiers, listed: Identifiers) -> dict[str, str]:
    """Number the patients that only DICOM headers name, in the order of their first files."""
    public = set(listed)
    private = dict.fromkeys(patient for patient in patients if patient and patient not in public)
    return {patient: f"dicom patient {number}" for number, patient in enumerate(private, 1)}


def _get_rarest_findings(indicators: np.ndarray) -> np.ndarray:
    """Return each sample's rarest positive class, or the class count if it has none."""
    is_positive = indicators == 1
    frequencies = np.where(is_positive, is_positive.sum(axis=0), np.inf)
    return np.where(is_positive.any(axis=1), frequencies.argmin(axis=1), indicators.shape[1])


def _check_patient_leaks(splits: np.ndarray, patients: Identifiers, paths: list[str]) -> None:
    if pairs := find_leaks(link_groups(patients), splits):
        first, second = (paths[index] for index in pairs[0])
        raise InputError(
            f"{len(pairs):,} patients are in two splits, which would inflate the metrics. One has "
            f"{first} and {second}. Move the files, or remove the splits to have them generated. "
            "If the identifiers do not denote patients, set --group-by none."
        )
