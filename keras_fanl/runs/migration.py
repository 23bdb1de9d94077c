"""Fill in the sample index of a run of format version 1, which recomputed its splits."""

import os
import tomllib
from pathlib import Path

from keras_fanl import datasets
from keras_fanl.datasets import Dataset, Reading
from keras_fanl.datasets.format_1 import load_format_1
from keras_fanl.datasets.medmnist import get_cache_path
from keras_fanl.datasets.sources import Data
from keras_fanl.runs.record import read_record
from keras_fanl.runs.run import find_run, read_calibrations
from keras_fanl.runs.sample_index import NO_PATIENT, HashedSamples, SampleIndex, Usage
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.run_layout import CONFIG_FILE, FORMAT_1_SAMPLES_FILE, SAMPLES_FILE


def load_sample_index(
    directory: Path, cache: Path | None = None, original: Dataset | None = None
) -> SampleIndex:
    """Return the sample index of the run in `directory`, which is not modified.

    For format version 1, the splits are recomputed from the run's data if that is available
    without a download. Otherwise the run's samples are known only from `seen.txt`.

    Args:
        directory: A run directory of any format version.
        cache: As in `datasets.load`.
        original: The result of `rebuild_format_1_dataset`, if the caller has it.
    """
    record = read_record(directory)
    if record["format_version"] > 1:
        return SampleIndex.read(directory)
    if (directory / SAMPLES_FILE).exists():  # `calibrate` has stored an earlier migration.
        index = SampleIndex.read(directory)
    else:
        index = SampleIndex(other_usages=_read_format_1_usages(directory, cache))
    source = record["data"]["source"]
    if not index.splits and original is None and source and _is_local(source):
        original = rebuild_format_1_dataset(directory, source, cache)
    if index.splits or original is None:
        return index
    # `seen.txt` lists train and val together, which the recomputed splits supersede.
    seen = _read_seen_file(directory)
    usages = (x for x in index.other_usages if x[1] != seen)
    return SampleIndex.from_dataset(original, usages, not original.task.is_multi_label)


def rebuild_format_1_dataset(directory: Path, data: Data, cache: Path | None) -> Dataset | None:
    """Return `data` with the splits of the run in `directory`, or `None` if it is other data."""
    expected = read_record(directory)["data"]
    reading = Reading(**expected["reading"])
    try:
        if isinstance(data, Dataset):
            dataset = datasets.load(data, reading=reading, cache=cache)
        else:
            dataset = load_format_1(os.fspath(data), reading, cache)
    except InputError, FileNotFoundError:
        return None
    return dataset if dataset.sha256 == expected["sha256"] else None


def _read_format_1_usages(directory: Path, cache: Path | None) -> list[tuple[Usage, HashedSamples]]:
    usages: list[tuple[Usage, HashedSamples]] = []
    if seen := _read_seen_file(directory):
        usages.append(("train", seen))
    for calibration in read_calibrations(directory):
        if calibration.fingerprints:
            usages.append(("calibration", _wrap_format_1_hashes(calibration.fingerprints)))
    if (parent := _find_parent(directory)) is not None:
        usages += load_sample_index(parent, cache).list_usages()
    return usages


def _read_seen_file(directory: Path) -> HashedSamples | None:
    path = directory / FORMAT_1_SAMPLES_FILE
    return _wrap_format_1_hashes(path.read_text().split()) if path.is_file() else None


def _wrap_format_1_hashes(hashes: list[str]) -> HashedSamples:
    return HashedSamples("", hashes, [NO_PATIENT] * len(hashes), is_format_1=True)


def _find_parent(directory: Path) -> Path | None:
    """Return the run that a format-1 run fine-tuned, if it still exists."""
    try:
        config = tomllib.loads((directory / CONFIG_FILE).read_text(encoding="utf-8"))
        parent = find_run(config["from_run"])
    except OSError, KeyError, ValueError:
        return None
    return parent if parent.resolve() != directory.resolve() else None


def _is_local(source: str) -> bool:
    medmnist_name = source.partition(":")[0].removesuffix("_30k")
    return source == "digits" or os.path.isabs(source) or get_cache_path(medmnist_name).exists()
