"""`samples.json`: which samples and patients a run has used, as salted hashes."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.dataset import SampleMetadata
from keras_fanl.datasets.splitting import split_validation_indices
from keras_fanl.runs.record import FORMAT_VERSION, read_versioned_json
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import to_json, write_text
from keras_fanl_runtime.run_layout import SAMPLES_FILE

NO_PATIENT = "-"
HEAD_SPLIT = "val_head"  # The half of `val` that fitted a `Verdict` layer, in earlier runs
type Usage = Literal["train", "val", "calibration"]


@dataclass(frozen=True)
class HashedSamples:
    """A sequence of samples and their patients, without any identifier in clear text.

    Attributes:
        salt: The random key of the hashes.
        samples: One hash of each sample's fingerprint.
        patients: One hash of each sample's patient identifier, or `NO_PATIENT`.
        is_format_1: Whether `samples` are the unsalted hashes of preprocessed images that format
            version 1 stored.
    """

    salt: str
    samples: list[str]
    patients: list[str]
    is_format_1: bool = False

    @classmethod
    def from_metadata(
        cls, metadata: SampleMetadata, indices: Any = slice(None), salt: str | None = None
    ) -> HashedSamples:
        """Hash the samples at `indices`, with a new random `salt` by default."""
        salt = salt or secrets.token_hex(16)
        samples = _hash_identifiers(metadata.fingerprints[indices], salt)
        return cls(salt, samples, _hash_identifiers(metadata.patients[indices], salt))

    def match_samples(self, metadata: SampleMetadata) -> np.ndarray:
        """Return a boolean mask of the samples in `metadata` that are in this sequence."""
        return _match_hashes(_hash_identifiers(metadata.fingerprints, self.salt), self.samples)

    def match_patients(self, metadata: SampleMetadata) -> np.ndarray:
        """Return a boolean mask of the samples in `metadata` whose patient is in this sequence."""
        known = set(self.patients) - {NO_PATIENT}
        return _match_hashes(_hash_identifiers(metadata.patients, self.salt), known)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, in which each list is one space-separated string."""
        patients = " ".join(self.patients) if set(self.patients) - {NO_PATIENT} else ""
        return asdict(self) | {"samples": " ".join(self.samples), "patients": patients}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> HashedSamples:
        """Invert `to_dict`."""
        samples = content["samples"].split()
        patients = content["patients"].split() or [NO_PATIENT] * len(samples)
        return cls(content["salt"], samples, patients, content["is_format_1"])


@dataclass(frozen=True)
class SampleIndex:
    """The samples of a run.

    Attributes:
        splits: The samples of `train`, `val` and `test`, in order and with one salt. If there is a
            `HEAD_SPLIT`, `val` excludes it. It is empty for a format-1 run whose data is no longer
            available.
        other_usages: The samples that trained or validated an ancestor, or calibrated this run or
            an ancestor.
    """

    splits: dict[str, HashedSamples] = field(default_factory=dict)
    other_usages: list[tuple[Usage, HashedSamples]] = field(default_factory=list)

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        other_usages: Iterable[tuple[Usage, HashedSamples]] = (),
        has_head_split: bool = False,
    ) -> SampleIndex:
        """Index the splits of the dataset that a run is trained on."""
        salt, splits = secrets.token_hex(16), {}
        for name in dataset.splits:
            parts: dict[str, Any] = {name: slice(None)}
            if name == "val" and has_head_split:
                parts[HEAD_SPLIT], parts[name] = split_validation_indices(
                    dataset.get_group_ids(name)
                )
            for part, indices in parts.items():
                splits[part] = HashedSamples.from_metadata(
                    dataset.get_metadata(name), indices, salt
                )
        return cls(splits, list(other_usages))

    def list_usages(self) -> list[tuple[Usage, HashedSamples]]:
        """Return all samples that have influenced the run, with the way in which they did."""
        usages: dict[str, Usage] = {"train": "train", HEAD_SPLIT: "val", "val": "val"}
        own = [(usage, self.splits[name]) for name, usage in usages.items() if name in self.splits]
        return own + self.other_usages

    def save(self, directory: Path) -> None:
        """Write `samples.json` to `directory`."""
        content = {
            "format_version": FORMAT_VERSION,
            "splits": {name: samples.to_dict() for name, samples in self.splits.items()},
            "other_usages": [
                {"usage": usage, **samples.to_dict()} for usage, samples in self.other_usages
            ],
        }
        write_text(directory / SAMPLES_FILE, to_json(content))

    @classmethod
    def read(cls, directory: Path) -> SampleIndex:
        """Read `samples.json` from `directory`, or raise `InputError`."""
        path = directory / SAMPLES_FILE
        if not path.is_file():
            raise InputError(f"{path} is missing, so the run's training samples are unknown.")
        content = read_versioned_json(path, "splits", "other_usages")
        try:
            return cls(
                {name: HashedSamples.from_dict(x) for name, x in content["splits"].items()},
                [(x["usage"], HashedSamples.from_dict(x)) for x in content["other_usages"]],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error


def _hash_identifiers(identifiers: Iterable[str | None], salt: str) -> list[str]:
    keyed = hashlib.blake2b(key=salt.encode(), digest_size=8)

    def hash_identifier(identifier: str) -> str:
        state = keyed.copy()
        state.update(identifier.encode(errors="backslashreplace"))
        return state.hexdigest()

    return [NO_PATIENT if x is None else hash_identifier(x) for x in identifiers]


def _match_hashes(hashes: list[str], known: Iterable[str]) -> np.ndarray:
    known = set(known)
    return np.array([value in known for value in hashes], bool)
