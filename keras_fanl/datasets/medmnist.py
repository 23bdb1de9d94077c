"""The catalog of MedMNIST datasets, and their download."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import pooch

from keras_fanl_runtime.errors import InputError

URL = "https://zenodo.org/records/10519652/files/{name}.npz?download=1"
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CatalogEntry:
    """The task, modality, class names and checksum of one MedMNIST file."""

    task: str
    modality: str
    classes: tuple[str, ...]
    md5: str


def _read_catalog() -> dict[str, CatalogEntry]:
    catalog = {}
    for name, row in tomllib.loads((files(__package__) / "medmnist.toml").read_text()).items():
        for size, md5 in row["md5"].items():
            stem = name if size == "28" else f"{name}_{size}"
            catalog[stem] = CatalogEntry(row["task"], row["modality"], tuple(row["classes"]), md5)
    return catalog


CATALOG = _read_catalog()  # By file stem: pathmnist, pathmnist_64, ...


def get_cache_path(name: str) -> Path:
    """Return the path of the dataset `name`, in the directory that `medmnist` also uses."""
    return Path.home() / ".medmnist" / f"{name}.npz"


def is_official(path: Path, name: str) -> bool:
    """Return whether the file at `path` has the published MD5 of the dataset `name`."""
    return pooch.file_hash(path, "md5") == CATALOG[name].md5


def fetch_dataset(name: str) -> Path:
    """Return the verified file of a MedMNIST dataset, and download it if it is not cached.

    Args:
        name: A key of `CATALOG`.

    Raises:
        InputError: If the download fails, or the cached file has another checksum.
    """
    path = get_cache_path(name)
    if not path.exists():
        _download_dataset(name, path)
    elif not is_official(path, name):
        raise InputError(
            f"{path} is corrupt or not the official {name}: its MD5 differs. "
            "Delete it to download it again, or pass its path to use it as a custom dataset."
        )
    return path


def _download_dataset(name: str, path: Path) -> None:
    url = URL.format(name=name)
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    try:
        pooch.retrieve(
            url, f"md5:{CATALOG[name].md5}", path.name, path.parent, downloader=downloader
        )
    except (OSError, ValueError) as error:  # ValueError is a checksum mismatch.
        raise InputError(
            f"Could not download {name}: {error}\nDownload {url} manually and save it as {path}."
        ) from error
