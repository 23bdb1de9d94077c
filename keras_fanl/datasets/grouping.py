"""Determine each sample's patient, and the groups that a generated split must not divide."""

import re
import statistics
from collections import Counter, defaultdict

import numpy as np

from keras_fanl.datasets.listing import HeaderPolicy
from keras_fanl.datasets.samples import SampleMetadata
from keras_fanl.datasets.splitting import link_groups
from keras_fanl_runtime.listing.patients import (
    Identifiers,
    merge_identifiers,
)

DEFAULT_HEADER_ID = re.compile(r"0+|12345\d*")
PLACEHOLDER_SIZE_RATIO = 10


def combine_identifiers(
    listed: Identifiers, headers: Identifiers, policy: HeaderPolicy
) -> Identifiers:
    """Complete the `listed` identifiers with those of the DICOM `headers`, under `policy`."""
    if policy is HeaderPolicy.IGNORE or not any(headers):
        return listed
    if policy is HeaderPolicy.MERGE:
        return merge_identifiers(listed, headers)
    return [name or header for name, header in zip(listed, headers, strict=True)]


def find_placeholder_id(headers: Identifiers) -> str | None:
    """Return the DICOM `PatientID` that too many files share for it to be a patient, if any."""
    counts = Counter(filter(None, headers)).most_common()
    if not counts:
        return None
    (identifier, count), *others = counts
    is_majority = count > len(headers) / 2
    if not others:
        return identifier if is_majority else None
    is_outlier = count > PLACEHOLDER_SIZE_RATIO * statistics.median(size for _, size in others)
    is_default = DEFAULT_HEADER_ID.fullmatch(identifier)
    return identifier if is_outlier and (is_majority or is_default) else None


def link_samples(metadata: SampleMetadata) -> np.ndarray:
    """Return group indices of shape (N,) that link each patient's samples and identical images.

    An image that three or more patients share, such as a blank slice, links them only if they
    share most of their images. Otherwise it would chain unrelated patients into one group.
    """
    patients = link_groups(metadata.patients)
    owners: dict[str, set[int]] = defaultdict(set)
    for fingerprint, patient in zip(metadata.fingerprints, patients.tolist(), strict=True):
        owners[fingerprint].add(patient)
    image_counts = Counter(patient for members in owners.values() for patient in members)
    shared_images: dict[frozenset[int], list[str]] = defaultdict(list)
    for fingerprint, members in owners.items():
        if len(members) > 2:
            shared_images[frozenset(members)].append(fingerprint)
    ignored = {
        fingerprint
        for members, fingerprints in shared_images.items()
        if len(fingerprints) <= max(image_counts[patient] for patient in members) / 2
        for fingerprint in fingerprints
    }
    # Copies without a patient identifier always stay together.
    keys = [
        None if patient and fingerprint in ignored else fingerprint
        for fingerprint, patient in zip(metadata.fingerprints, metadata.patients, strict=True)
    ]
    return link_groups(patients, keys)
