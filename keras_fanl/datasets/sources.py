"""Load a dataset from a name, a file, a directory or `medmnist` objects."""

import difflib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl.datasets.arrays import from_arrays, resolve_task
from keras_fanl.datasets.dataset import Dataset, Reading
from keras_fanl.datasets.files import is_file_source, load_files, scan_file_source
from keras_fanl.datasets.medmnist import CATALOG, fetch_dataset, get_cache_path, is_official
from keras_fanl.datasets.npz import load_npz_dataset
from keras_fanl.datasets.samples import SampleTable
from keras_fanl.datasets.subset import SUBSET_NAME, make_subset
from keras_fanl.datasets.summary import iter_reading_warnings
from keras_fanl.datasets.transforms import apply_reading, record_metadata
from keras_fanl_runtime.discovery import iter_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.tasks import Task

type Data = Dataset | str | os.PathLike[str]

BUILT_IN_NAMES = ("digits", SUBSET_NAME, *CATALOG)
BUILT_IN_PREFIX = "builtin:"
logger = logging.getLogger("keras_fanl")


def load(
    data: Data,
    task: str | None = None,
    reading: Reading = Reading(),  # noqa: B008 (immutable)
    *,
    format: InputFormat | None = None,
    cache: Path | None = None,
) -> Dataset:
    """Load a dataset.

    Args:
        data: `"digits"`; a MedMNIST name such as `"pathmnist"` or `"pathmnist_64"`;
            `"pathmnist_30k"`, the paper's subset, or `"pathmnist_30k:INDICES.npz"`; a directory
            of images; a CSV or Excel manifest; an `.npz` file with `train_images`,
            `train_labels`, the same for `val` and `test`, and optionally `class_names`; or a
            `Dataset`. A local image directory takes precedence over a built-in name, unless the
            name has the prefix `builtin:`.
        task: Overrides the inferred task. `"ordinal"` declares the classes to be grades.
            `"multi-label"` and `"multi-class"` settle how ambiguous labels are read.
        reading: The image size, overrides of the detected layout, and how to generate splits.
        format: A trained model's input format. Files are converted to it, and no splits are
            generated.
        cache: The directory from which data over 1 GiB is memory-mapped.

    Returns:
        The validated dataset.

    Raises:
        InputError: If `data` does not exist, or is invalid or ambiguous.

    Example:
        ```python
        dataset = keras_fanl.datasets.load("digits")
        images, labels = dataset.split("train")
        ```
    """
    if isinstance(data, Dataset):
        dataset = apply_reading(data, reading, cache)
    elif (path := _resolve_path(os.fspath(data))) is None:
        dataset = apply_reading(_load_built_in(os.fspath(data), reading), reading, cache)
    else:
        if is_file_source(path):
            dataset = load_files(path, task, reading, format, cache)
        else:
            dataset = apply_reading(record_metadata(_load_npz(path, task, cache)), reading, cache)
        dataset = replace(dataset, source=str(path.resolve()))
        for message in iter_reading_warnings(dataset.tabulate_samples()):
            logger.warning(message)
    return _override_task(dataset, task)


def inspect(data: Data, task: str | None = None, reading: Reading = Reading()) -> SampleTable:  # noqa: B008
    """Return the samples and splits that `load` would produce, without keeping any pixels.

    Args:
        data: As in `load`, like `task` and `reading`.

    Raises:
        InputError: If `data` does not exist, or is invalid or ambiguous.
    """
    path = None if isinstance(data, Dataset) else _resolve_path(os.fspath(data))
    if path is None or not is_file_source(path):
        return load(data, task, reading).tabulate_samples()
    table = scan_file_source(path, task, reading)
    for message in iter_reading_warnings(table):
        logger.warning(message)
    return _override_task(table, task)


def qualify_source(source: str) -> str:
    """Return a `Dataset.source` in a form that no local directory can shadow."""
    return source if os.path.isabs(source) else BUILT_IN_PREFIX + source


def from_medmnist(*parts: Any) -> Dataset:
    """Create a dataset from `medmnist` objects. Their transforms are ignored.

    Args:
        *parts: Different splits of one MedMNIST dataset, such as `medmnist.PathMNIST("train")`.

    Returns:
        The dataset, with the official class names, task and modality.

    Raises:
        InputError: If `parts` mixes datasets or repeats a split.
    """
    splits: dict[str, Any] = {part.split: (part.imgs, part.labels) for part in parts}
    if len({part.flag for part in parts}) != 1 or len(splits) != len(parts):
        received = [f"{part.flag} {part.split}" for part in parts]
        raise InputError(
            f"`parts` must be different splits of one MedMNIST dataset. Received: parts={received}"
        )
    return from_arrays(**splits, name=parts[0].flag, **_get_catalog_attributes(parts[0].flag))


def _resolve_path(data: str) -> Path | None:
    """Return the local path that `data` denotes, or `None` if it is a built-in name."""
    name, path = data.lower().removeprefix(BUILT_IN_PREFIX), Path(data).expanduser()
    if name in BUILT_IN_NAMES or name.startswith(f"{SUBSET_NAME}:"):
        return path if _is_image_directory(path) else None
    if path.exists():
        return path
    cached_path = get_cache_path(data.removesuffix(".npz"))
    if path.name == data and cached_path.is_file():
        return cached_path
    matches = difflib.get_close_matches(name, BUILT_IN_NAMES, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    raise InputError(
        "`data` must be an existing path, 'digits' or a MedMNIST name. "
        f"Received: data='{data}'.{hint}"
    )


def _is_image_directory(path: Path) -> bool:
    """Return whether `path` holds images and no run, since outputs are named after datasets."""
    if not path.is_dir() or any(path.glob("config.toml")) or any(path.glob("*/config.toml")):
        return False
    return any(Path(file).parent != path for file in iter_image_files(str(path)))


def _override_task[T: (Dataset, SampleTable)](data: T, task: str | None) -> T:
    if task is None:
        return data
    is_multi_label, class_count = data.task.is_multi_label, len(data.class_names)
    return replace(data, task=resolve_task(data.name, task, is_multi_label, class_count))


def _load_built_in(data: str, reading: Reading) -> Dataset:
    if data.lower().startswith(BUILT_IN_PREFIX):
        data = data[len(BUILT_IN_PREFIX) :]
    name, _, index_file = data.partition(":")
    name = name.lower()
    if name == "digits":
        return replace(_load_digits(), source=name)
    if name == SUBSET_NAME:
        index_path = Path(index_file).expanduser().resolve() if index_file else None
        return make_subset(_load_medmnist("pathmnist"), index_path, reading.split_seed)
    return _load_medmnist(name)


def _load_npz(path: Path, task: str | None, cache: Path | None) -> Dataset:
    attributes: dict[str, Any] = {"task": task if task == Task.MULTI_LABEL else None}
    if path.stem in CATALOG and is_official(path, path.stem):
        attributes = _get_catalog_attributes(path.stem)
    return load_npz_dataset(path, cache, name=path.name, **attributes)


def _load_medmnist(name: str) -> Dataset:
    path = fetch_dataset(name)
    attributes = _get_catalog_attributes(name)
    dataset = load_npz_dataset(path, path.parent / "unpacked", name=name, **attributes)
    return replace(dataset, source=name)


def _get_catalog_attributes(name: str) -> dict[str, Any]:
    entry = CATALOG[name]
    return {"class_names": entry.classes, "task": entry.task, "modality": entry.modality}


def _load_digits() -> Dataset:
    """Return scikit-learn's 1,797 digits as 8-bit images of 8×8 pixels, split 60/20/20."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    order = np.random.default_rng(0).permutation(len(images))
    splits = [(images[index], digits.target[index]) for index in np.split(order, [1077, 1437])]
    return from_arrays(*splits, modality="generic", name="digits")
