"""The content of `run.json`."""

import importlib
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import keras

from keras_fanl.datasets import Dataset, Reading
from keras_fanl_runtime.run_files import FORMAT_VERSION, read_run_json
from keras_fanl_runtime.run_files import read_versioned_json as read_versioned_json


class DataRecord(TypedDict):
    """The dataset of a run. `source` is `None` for data that was passed in memory."""

    name: str
    source: str | None
    sha256: str
    reading: dict[str, Any]
    split_by: str


class RunRecord(TypedDict):
    """The content of `run.json`. `seed` and `plan` are `None` for a run from `create_run`."""

    format_version: int
    class_names: list[str]
    task: str
    input_shape: list[int]
    units: str
    pixel_range: list[float]
    seen_range: list[float]
    reading_rule: NotRequired[str]
    dicom_modality: NotRequired[str | None]
    min_16_bit_peak: NotRequired[float]
    data: DataRecord
    seed: int | None
    modality: str | None
    plan: dict[str, Any] | None
    backend: str
    devices: int
    versions: dict[str, str]
    seconds: NotRequired[float]


def make_record(
    dataset: Dataset,
    reading: Reading,
    *,
    modality: str | None = None,
    seed: int | None = None,
    plan: dict[str, Any] | None = None,
    device_count: int = 1,
) -> RunRecord:
    """Return the record of a new run on `dataset`, which was loaded with `reading`."""
    backend = keras.backend.backend()
    data: DataRecord = {
        "name": dataset.name,
        "source": dataset.source,
        "sha256": dataset.sha256,
        "reading": asdict(reading),
        "split_by": "patient" if dataset.has_patients else "image",
    }
    record = {
        "format_version": FORMAT_VERSION,
        "class_names": list(dataset.class_names),
        "task": str(dataset.task),
        **dataset.format.to_record(),
        "data": data,
        "seed": seed,
        "modality": modality,
        "plan": plan,
        "backend": backend,
        "devices": device_count,
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("keras-fanl", "keras", "numpy")},
            backend: str(importlib.import_module(backend).__version__),
        },
    }
    return cast(RunRecord, record)


def read_record(directory: Path) -> RunRecord:
    """Return the record of the run in `directory`, or raise `InputError`."""
    return cast(RunRecord, read_run_json(directory))
