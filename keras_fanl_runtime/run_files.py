"""Find a run directory, and read its versioned JSON files."""

import os
from pathlib import Path
from typing import Any

from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import read_json
from keras_fanl_runtime.run_layout import CALIBRATION_FILE, RECORD_FILE

FORMAT_VERSION = 2
PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "keras_fanl" / "pretrained"


def find_run(run: str | os.PathLike[str]) -> Path:
    """Return the directory of a finished run or of a pretrained model, or raise `InputError`."""
    path = Path(run)
    if (path / RECORD_FILE).is_file():
        return path
    pretrained = sorted(file.parent.name for file in PRETRAINED_DIRECTORY.glob(f"*/{RECORD_FILE}"))
    if str(run).lower() not in pretrained:
        raise InputError(
            f"`run` must be a directory with a {RECORD_FILE}, or a pretrained model "
            f"({', '.join(pretrained)}). Received: run='{path}'"
        )
    return PRETRAINED_DIRECTORY / str(run).lower()


def read_run_json(directory: Path) -> dict[str, Any]:
    """Return the content of `run.json`. See `read_versioned_json` for the errors."""
    keys = "class_names", "task", "input_shape", "units", "pixel_range", "seen_range", "data"
    return read_versioned_json(directory / RECORD_FILE, *keys)


def read_calibrations(directory: Path) -> list[Calibration]:
    """Return the calibrations of the run in `directory`, or raise `InputError`."""
    path = directory / CALIBRATION_FILE
    entries = read_versioned_json(path, "calibrations")["calibrations"]
    try:
        return [Calibration.from_dict(entry) for entry in entries]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_versioned_json(path: Path, *required_keys: str) -> dict[str, Any]:
    """Return the content of a run's JSON file.

    Raises:
        InputError: If the file has a later format version, or lacks one of `required_keys`.
    """
    return check_format_version(read_json(path), path, *required_keys)


def check_format_version(content: Any, path: Path, *required_keys: str) -> dict[str, Any]:
    """Return `content`, which was read from `path`, or raise as `read_versioned_json` does."""
    file_version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(file_version, int) and file_version > FORMAT_VERSION:
        raise InputError(
            f"{path} needs a newer keras-fanl. Expected a format version of at most "
            f"{FORMAT_VERSION}. Received: format_version={file_version}"
        )
    if not isinstance(file_version, int) or not all(key in content for key in required_keys):
        raise InputError(
            f"{path} is damaged or was not written by keras-fanl. "
            f"Expected the keys format_version, {', '.join(required_keys)}."
        )
    return content
