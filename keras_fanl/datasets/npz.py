"""Read the splits of an `.npz` file, from a memory-mapped copy if it is large."""

import hashlib
import logging
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl.datasets.arrays import from_arrays
from keras_fanl.datasets.dataset import Dataset
from keras_fanl.datasets.splitting import SPLITS
from keras_fanl_runtime.arrays import IN_MEMORY_BYTES
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import open_npz, read_npz, write_atomically

log = logging.getLogger("keras_fanl")


def load_npz_dataset(path: Path, cache: Path | None, **attributes: Any) -> Dataset:
    """Load a dataset from an `.npz` file.

    Args:
        path: A file with `SPLIT_images` and `SPLIT_labels`, or with `images` and `labels`,
            which become the test split. `class_names` is optional.
        cache: The directory into which a large archive is extracted once.
        **attributes: Keyword arguments of `from_arrays`.

    Raises:
        InputError: If the file is corrupt, or an array is missing or invalid.
    """
    arrays = {key.lower(): array for key, array in _load_arrays(path, cache).items()}
    if "images" in arrays:
        keys = {"test": ("images", "labels")}
    else:
        keys = {split: (f"{split}_images", f"{split}_labels") for split in SPLITS}
        keys = {split: pair for split, pair in keys.items() if arrays.keys() & pair} or keys
    if missing := [key for pair in keys.values() for key in pair if key not in arrays]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Its keys are: {', '.join(arrays)}.")
    if "class_names" in arrays:
        attributes["class_names"] = arrays["class_names"].astype(str).ravel().tolist()
    splits: dict[str, Any] = {
        split: (arrays[images], arrays[labels]) for split, (images, labels) in keys.items()
    }
    return from_arrays(**splits, **attributes)


def _load_arrays(path: Path, cache: Path | None) -> dict[str, np.ndarray]:
    with open_npz(path) as archive:
        members = archive.infolist()
        if cache is not None and sum(member.file_size for member in members) > IN_MEMORY_BYTES:
            return {
                member.filename.removesuffix(".npy"): _map_member(archive, path, member, cache)
                for member in members
            }
    return read_npz(path)


def _map_member(
    archive: zipfile.ZipFile, archive_path: Path, member: zipfile.ZipInfo, cache: Path
) -> np.ndarray:
    # The cache key includes the CRC, so a modified archive never reuses a stale copy.
    key = f"{archive_path.name} {member.filename} {member.CRC}"
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"
    if not path.is_file() or path.stat().st_size != member.file_size:
        log.info("Extracting %s (%.1f GB) to %s", member.filename, member.file_size / 1e9, cache)
        with (
            write_atomically(path) as temporary,
            archive.open(member) as source,
            temporary.open("wb") as destination,
        ):
            shutil.copyfileobj(source, destination, 2**22)
    return np.lib.format.open_memmap(path, mode="r")
