"""Select the labelled samples on which a run may be scored or calibrated."""

import itertools
import logging
import os
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl import datasets
from keras_fanl.datasets import Dataset, Reading
from keras_fanl.datasets.concatenation import ConcatenatedRows
from keras_fanl.datasets.iterables import from_iterables
from keras_fanl.datasets.pixels import decode_files
from keras_fanl.datasets.samples import Provenance, SampleMetadata, SampleTable
from keras_fanl.datasets.sources import Data, qualify_source
from keras_fanl.datasets.splitting import link_groups
from keras_fanl.runs.labels import match_labels
from keras_fanl.runs.leakage import find_used_samples
from keras_fanl.runs.migration import load_sample_index, rebuild_format_1_dataset
from keras_fanl.runs.run import Run
from keras_fanl.runs.sample_index import HEAD_SPLIT, NO_PATIENT, HashedSamples, SampleIndex
from keras_fanl_runtime.arrays import Images, LazyRows, select_rows
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.run_layout import CACHE_DIRECTORY

logger = logging.getLogger("keras_fanl")


@dataclass(frozen=True)
class HeldOutSet:
    """Labelled samples of one split.

    Attributes:
        name: The dataset's name.
        split: The split's name.
        images: The images, in the run's input format.
        labels: The labels, in the run's class order.
        metadata: The fingerprint, patient and file of each sample.
        group_ids: Integers that are equal for the samples of one patient, (N,).
        unit: `"patient"` if patients are known, and otherwise `"image"`.
        is_own: Whether this is a split of the run's own dataset.
        names: Each sample's path or, for arrays, its position such as `test[3]`, (N,).
        provenance: How the dataset's files were interpreted, or `None` for arrays.
        training: The whole training split, with lazily read images, if `is_own`.
    """

    name: str
    split: str
    images: Images
    labels: np.ndarray
    metadata: SampleMetadata
    group_ids: np.ndarray
    unit: str
    is_own: bool
    names: np.ndarray
    provenance: Provenance | None = None
    training: HeldOutSet | None = None

    def take(self, indices: np.ndarray) -> HeldOutSet:
        """Return the samples at `indices`."""
        return replace(
            self,
            images=select_rows(self.images, indices),
            labels=self.labels[indices],
            metadata=self.metadata.take(indices),
            group_ids=self.group_ids[indices],
            names=self.names[indices],
        )


def load_evaluation_set(
    run: Run,
    data: Data | None,
    split: str | None,
    reading_settings: Mapping[str, Any] | None = None,
    ensemble: Sequence[Run] = (),
) -> tuple[HeldOutSet, int]:
    """Return the samples to score, and the number that were excluded.

    A sample is excluded if it, or its patient, has trained or calibrated the run or an ancestor.
    `split` defaults to `test`. See `load_held_out_set` for the arguments.
    """
    held_out, excluded_count, _ = load_held_out_set(run, data, split, reading_settings, ensemble)
    return held_out, excluded_count


def load_held_out_set(
    run: Run,
    data: Data | None,
    split: str | None,
    reading_settings: Mapping[str, Any] | None = None,
    ensemble: Sequence[Run] = (),
    for_calibration: bool = False,
) -> tuple[HeldOutSet, int, SampleIndex]:
    """Return the unused samples of one split, the number excluded, and the run's sample index.

    Args:
        run: The run.
        data: Labelled data, or `None` for the run's own. If half of the run's own validation
            split fitted a `Verdict` layer, `val` is the other half.
        split: The split's name. Defaults to `val` for calibration and to `test` otherwise, or else
            to the split that `data` has.
        reading_settings: Fields of `datasets.Reading` for reading `data`.
        ensemble: Other runs, whose used samples are excluded too.
        for_calibration: Whether to keep samples that earlier calibrations have used.

    Raises:
        InputError: If the data does not fit the run, or if no sample remains.
    """
    cache = run.resolve_output_directory(None) / CACHE_DIRECTORY
    dataset, index = _load_dataset(run, data, dict(reading_settings or {}), cache)
    table = dataset.tabulate_samples()
    own_rows = _restore_splits(table, index, is_source=data is None)
    if own_rows is None and data is None:
        raise _make_changed_error(run)
    rows = own_rows or table.split_indices
    if split is None:
        preferred = "val" if for_calibration else "test"
        fallback = next((name for name in rows if name != "train"), "train")
        split = preferred if preferred in rows else fallback
    if own_rows and split == "train":
        raise InputError(
            "`split` must be 'val' or 'test' when `data` is the run's training dataset. "
            "Received: split='train'"
        )

    def describe_split(name: str, images: Images) -> HeldOutSet:
        metadata, labels = table.metadata.take(rows[name]), table.labels[rows[name]]
        if own_rows and not dataset.has_patients:  # A copy may have lost what named its patients.
            stored = [None if x == NO_PATIENT else x for x in index.splits[name].patients]
            metadata = metadata._replace(patients=np.array(stored, object))
        if dataset.has_class_names or not own_rows:
            labels = match_labels(run, dataset, labels)
        return HeldOutSet(
            name=dataset.name,
            split=name,
            images=images,
            labels=labels,
            metadata=metadata,
            group_ids=link_groups(metadata.patients),
            unit="patient" if any(metadata.patients) else "image",
            is_own=own_rows is not None,
            names=np.array([table.get_sample_name(row) for row in rows[name]], object),
            provenance=dataset.provenance,
        )

    selected = dataset.resplit({x: rows[x] for x in rows if x != "train"}) if own_rows else dataset
    images = selected.split(split).images
    held_out = describe_split(split, validate_images(run, dataset.name, images))
    if own_rows:
        pool = ConcatenatedRows([part.images for part in dataset.splits.values()])
        training = describe_split("train", LazyRows(pool, rows["train"]))
        held_out = replace(held_out, training=training)

    # Only training rules out the run's own validation samples, which are never reported as new.
    is_own_val = held_out.is_own and split == "val"
    indices = [index, *(load_sample_index(member.path, cache) for member in ensemble)]
    used = [
        samples
        for usage, samples in itertools.chain(*map(SampleIndex.list_usages, indices))
        if usage == "train" or not (is_own_val or (for_calibration and usage == "calibration"))
    ]
    variants = _list_format_1_variants(run, held_out, used, cache)
    is_used = find_used_samples(images, held_out.metadata, used, variants)
    return _exclude_samples(held_out, is_used), int(is_used.sum()), index


def validate_images(run: Run, dataset_name: str, images: Images) -> Images:
    """Return `images` as the run's model takes them, or raise `InputError` with `dataset_name`."""
    try:
        return run.format.validate_batch(images)
    except InputError as error:
        raise InputError(f"{dataset_name}: {error}") from error


def _load_dataset(
    run: Run, data: Data | None, settings: dict[str, Any], cache: Path
) -> tuple[Dataset, SampleIndex]:
    if unknown := settings.keys() - {field.name for field in fields(Reading)}:
        raise InputError(f"Expected fields of `Reading`. Received: {', '.join(sorted(unknown))}")
    saved = run.record["data"]
    if data is None and saved["source"] is None:
        raise InputError(f"`data` is required, because {run.path} was trained on in-memory data.")
    if isinstance(data, tuple | list):
        data = from_iterables(data)
    source = data or qualify_source(str(saved["source"]))
    task = run.task if run.task.is_multi_label else None
    if run.record["format_version"] == 1 and not settings:
        if original := rebuild_format_1_dataset(run.path, data or str(saved["source"]), cache):
            return original, load_sample_index(run.path, cache, original)
        if data is None:
            raise _make_changed_error(run)

    index = load_sample_index(run.path, cache)
    training_reading = replace(Reading(**saved["reading"]), fold=None)
    if data is not None and (isinstance(data, Dataset) or os.path.abspath(data) != saved["source"]):
        # The training options may not suit other data. Where they do, they identify its patients.
        inherited = _select_transferable_options(training_reading)
        defaults = Reading(training_reading.image_size, volumes=training_reading.volumes)
        if inherited and not isinstance(data, Dataset):
            with suppress(InputError):
                reading = replace(defaults, **(inherited | settings))
                dataset = datasets.load(data, task, reading, format=run.format, cache=cache)
                match_labels(run, dataset, dataset.tabulate_samples().labels)
                return dataset, index
        training_reading = replace(defaults, split_seed=training_reading.split_seed)
    reading = replace(training_reading, **settings)
    return datasets.load(source, task, reading, format=run.format, cache=cache), index


def _select_transferable_options(reading: Reading) -> dict[str, Any]:
    names = "group_by", "layout", "label_column", "path_column", "group_column", "split_column"
    return {
        name: value for name in names if (value := getattr(reading, name)) not in (None, "none")
    }


def _restore_splits(
    table: SampleTable, index: SampleIndex, is_source: bool
) -> dict[str, np.ndarray] | None:
    """Return the rows of `table` in each of the run's splits, or `None` if it is other data.

    The run's own source may have grown. Data that the caller names may not have any new sample.
    """
    if not index.splits:
        return None
    metadata = table.metadata
    hashes = HashedSamples.from_metadata(metadata, salt=index.splits["train"].salt)
    positions: dict[str, deque[int]] = defaultdict(deque)
    for position, value in enumerate(hashes.samples):
        positions[value].append(position)
    try:
        indices = {
            name: np.array([positions[value].popleft() for value in samples.samples], int)
            for name, samples in index.splits.items()
        }
    except IndexError:
        return None
    remaining = np.array([position for queue in positions.values() for position in queue], int)
    if len(remaining) and not is_source:  # `train` may have dropped them as leaks.
        extra = metadata.take(remaining)
        usages = [samples for _, samples in index.list_usages() if not samples.is_format_1]
        matches = [x.match_samples(extra) | x.match_patients(extra) for x in usages]
        if not np.any(matches, axis=0).all():
            return None
    indices.pop(HEAD_SPLIT, None)
    return indices


def _list_format_1_variants(
    run: Run, held_out: HeldOutSet, used: list[HashedSamples], cache: Path
) -> list[Images]:
    """Return the samples as format version 1 hashed them when it calibrated and when it trained."""
    if not any(samples.is_format_1 for samples in used):
        return []
    if not all(held_out.metadata.files) or run.format.units != "display":
        return [held_out.images]
    unrounded_format = replace(run.format, seen_range=None)
    files = list(held_out.metadata.files)
    return [held_out.images, decode_files(files, Reading(), unrounded_format, cache).images]


def _exclude_samples(held_out: HeldOutSet, is_used: np.ndarray) -> HeldOutSet:
    if not is_used.any():
        return held_out
    hint = ""
    if held_out.unit == "patient" and not held_out.is_own:
        hint = " If its patient identifiers only coincide with the run's, set --group-by none."
    if is_used.all():
        raise InputError(
            f"Every image in the {held_out.split} split of {held_out.name}, or its patient, has "
            f"trained or calibrated the run, so none is left.{hint}"
        )
    logger.warning(
        "%d of %d images are left out: they, or their patients, trained or calibrated the run.%s",
        *(is_used.sum(), len(is_used), hint),
    )
    return held_out.take(np.flatnonzero(~is_used))


def _make_changed_error(run: Run) -> InputError:
    return InputError(
        f"{run.record['data']['source']} has changed since {run.path} was trained. "
        "Pass it as `data` to score the samples that the run has not used."
    )
