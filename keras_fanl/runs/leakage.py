"""Find samples that have already influenced a model, and keep them out of held-out splits."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.concatenation import ConcatenatedRows
from keras_fanl.datasets.samples import SampleMetadata, SampleTable
from keras_fanl.datasets.splitting import (
    SPLIT_FRACTIONS,
    SPLITS,
    assign_stratified_splits,
    link_groups,
)
from keras_fanl.runs.sample_index import HashedSamples, Usage
from keras_fanl_runtime.arrays import Images, LazyRows, compute_fingerprints

logger = logging.getLogger("keras_fanl")


def find_used_samples(
    images: Images,
    metadata: SampleMetadata,
    used: Iterable[HashedSamples],
    format_1_variants: Sequence[Images] = (),
) -> np.ndarray:
    """Return a boolean mask of the samples that are in `used`, or whose patient is.

    A constant image does not identify a patient. If it occurs several times, as blank slices do,
    it does not identify a sample either.

    Args:
        images: The preprocessed samples, (N, *spatial, channels).
        metadata: Their fingerprints and patients.
        used: The samples to look for.
        format_1_variants: Other preprocessings of `images` that format version 1 may have hashed.
    """
    same_content, same_patient = np.zeros((2, len(images)), bool)
    format_1_hashes: set[str] = set()
    for samples in used:
        if samples.is_format_1:
            format_1_hashes.update(samples.samples)
        else:
            same_content |= samples.match_samples(metadata)
            same_patient |= samples.match_patients(metadata)
    for variant in (images, *format_1_variants) if format_1_hashes else ():
        same_content |= [value in format_1_hashes for value in compute_fingerprints(variant)]

    occurrences, used_patients = Counter(metadata.fingerprints), set()
    for index in np.flatnonzero(same_content):
        if (image := images[index]).min() < image.max():
            used_patients.add(metadata.patients[index])
        elif occurrences[metadata.fingerprints[index]] > 1:
            same_content[index] = False
    used_patients.discard(None)
    return same_content | same_patient | [patient in used_patients for patient in metadata.patients]


def remove_leaks(
    dataset: Dataset,
    ancestor_usages: Sequence[tuple[Usage, HashedSamples]] = (),
    split_seed: int | None = None,
) -> Dataset:
    """Return `dataset` with only new samples in `test`, and no training sample in `val`.

    Args:
        dataset: The data of a new run.
        ancestor_usages: The samples of the run that is fine-tuned, and of its ancestors.
        split_seed: If given, a generated test split that leaks is generated again with this seed.
            Otherwise leaked samples are dropped.
    """
    table = dataset.tabulate_samples()
    pool = ConcatenatedRows([split.images for split in dataset.splits.values()])
    images = LazyRows(pool, np.arange(len(table.labels)))
    indices = dict(table.split_indices)

    def find_used(usages: Iterable[HashedSamples]) -> np.ndarray:
        return find_used_samples(images, table.metadata, usages)

    def find_duplicates(split: str, earlier_split: str) -> np.ndarray:
        metadata = table.metadata.take(indices[split])
        earlier = HashedSamples.from_metadata(table.metadata, indices[earlier_split])
        return find_used_samples(LazyRows(pool, indices[split]), metadata, [earlier])

    was_trained = find_used(samples for usage, samples in ancestor_usages if usage == "train")
    was_used = find_used(samples for _, samples in ancestor_usages)
    is_generated = "test" in dataset.generated_splits and split_seed is not None
    is_resplit = is_generated and (
        was_used[indices["test"]].any() or was_trained[indices["val"]].any()
    )
    if is_resplit:
        indices = _resplit_around_used(table, was_trained, was_used, split_seed or 0)
        logger.info("The splits were generated so that `test` has no sample of the source run.")

    dropped_count = 0
    for split, is_inherited, earlier_splits in (
        ("val", was_trained, ("train",)),
        ("test", was_used, ("train", "val")),
    ):
        if split not in indices:
            continue
        is_leak = is_inherited[indices[split]]
        for earlier_split in filter(indices.__contains__, earlier_splits):
            is_leak |= find_duplicates(split, earlier_split)
        if is_leak.any():
            logger.warning(
                "%d of the %d %s images of %s are left out: they, or their patients, are also in "
                "the %s data of this run or of the run that it fine-tunes.",
                *(is_leak.sum(), len(is_leak), split, dataset.name, " or ".join(earlier_splits)),
            )
            indices[split], dropped_count = indices[split][~is_leak], dropped_count + is_leak.sum()
    return dataset.resplit(indices) if is_resplit or dropped_count else dataset


def _resplit_around_used(
    table: SampleTable, was_trained: np.ndarray, was_used: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Keep used samples in `train` and `val`, and divide the rest to restore the split sizes."""
    splits, is_new = np.where(was_trained, 0, 1), ~was_used
    missing_counts = np.multiply(SPLIT_FRACTIONS, len(splits)) - np.bincount(
        splits[was_used], None, 3
    )
    metadata = table.metadata.take(np.flatnonzero(is_new))
    if is_new.any():
        groups = link_groups(metadata.patients if any(metadata.patients) else metadata.fingerprints)
        fractions = np.maximum(missing_counts, 1e-3).tolist()
        splits[is_new] = assign_stratified_splits(table.labels[is_new], groups, fractions, seed)
    return {name: np.flatnonzero(splits == number) for number, name in enumerate(SPLITS)}
