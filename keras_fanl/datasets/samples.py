"""Describe samples without their pixels: identity, origin, label and split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_fanl_runtime.discovery import SkippedFile
from keras_fanl_runtime.listing.cells import Table
from keras_fanl_runtime.listing.names import normalize_name as normalize_name
from keras_fanl_runtime.tasks import Task


class SampleMetadata(NamedTuple):
    """What identifies each of N samples. All arrays have shape (N,) and dtype `object`.

    Attributes:
        fingerprints: The hash of each sample's content before any preprocessing.
        patients: Each sample's normalised patient identifier, or `None`. Never store these.
        files: Each sample's path, or `None`.
    """

    fingerprints: np.ndarray
    patients: np.ndarray
    files: np.ndarray

    @classmethod
    def from_sequences(
        cls,
        fingerprints: Sequence[str],
        patients: Sequence[str | None] | None = None,
        files: Sequence[str] | None = None,
    ) -> SampleMetadata:
        """Create metadata in which omitted columns are `None` for every sample."""
        unknown = [None] * len(fingerprints)
        columns = fingerprints, patients or unknown, files or unknown
        return cls(*(np.array(column, object) for column in columns))

    @classmethod
    def concatenate_parts(cls, parts: Iterable[SampleMetadata]) -> SampleMetadata:
        """Join the samples of `parts` in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: np.ndarray) -> SampleMetadata:
        """Return the metadata of the samples at `index`."""
        return SampleMetadata(*(column[index] for column in self))


@dataclass(frozen=True)
class Provenance:
    """How a directory or a manifest was interpreted.

    Attributes:
        roles: The role of each directory level or column, by its description.
        skipped: The files that are not samples, with the reasons.
        warnings: Decisions that the user should verify.
        patient_aliases: The name of each normalised patient identifier in outputs: the user's
            spelling, or a pseudonym if it comes from a DICOM header.
        lists_findings: Whether multi-label cells list the positive findings, so that a finding
            that is not among the class names is negative in every sample.
        manifest: The rows of the manifest, if the source is one.
        manifest_paths: The file of each of those rows.
    """

    roles: Mapping[str, str] = field(default_factory=dict)
    skipped: Sequence[SkippedFile] = ()
    warnings: Sequence[str] = ()
    patient_aliases: Mapping[str, str] = field(default_factory=dict, repr=False)
    lists_findings: bool = False
    manifest: Table | None = field(default=None, repr=False)
    manifest_paths: Sequence[str] = field(default=(), repr=False)


@dataclass(frozen=True)
class SampleTable:
    """All N samples of a dataset, without their pixels.

    Attributes:
        name: The name of the dataset.
        class_names: The name of each class, in label order.
        task: The type of classification problem.
        input_shape: The shape of one sample, (*spatial, channels).
        labels: Shape (N,), or (N, classes) if the task is multi-label.
        metadata: The identity of each sample.
        split_indices: The indices of each split's samples, by split name.
        generated_splits: The splits that the library generated.
        provenance: How the files were interpreted, or `None` for arrays.
    """

    name: str
    class_names: tuple[str, ...]
    task: Task
    input_shape: tuple[int, ...]
    labels: np.ndarray
    metadata: SampleMetadata
    split_indices: dict[str, np.ndarray]
    generated_splits: tuple[str, ...]
    provenance: Provenance | None

    @property
    def split_names(self) -> np.ndarray:
        """The name of each sample's split, of shape (N,)."""
        names = np.empty(len(self.labels), object)
        for name, index in self.split_indices.items():
            names[index] = name
        return names

    def get_sample_name(self, index: int) -> str:
        """Return the path of the sample at `index`, or for arrays a name such as `val[3]`."""
        if path := self.metadata.files[index]:
            return path
        for split, members in self.split_indices.items():
            position = np.searchsorted(members, index)
            if position < len(members) and members[position] == index:
                return f"{split}[{position}]"
        raise IndexError(index)


def format_groups(patients: Iterable[str | None], provenance: Provenance | None) -> list[str]:
    """Return the `group` cell of each sample for a CSV file, without any DICOM PatientID."""
    aliases = provenance.patient_aliases if provenance else {}
    return [aliases.get(patient, patient) if patient else "" for patient in patients]
