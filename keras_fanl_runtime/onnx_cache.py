"""Keep the ONNX form of a run's model, under the hash of `model.keras`.

The graph contains no calibration, so it stays valid until the model is replaced.
"""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import write_atomically
from keras_fanl_runtime.onnx_model import OnnxModel
from keras_fanl_runtime.run_files import PRETRAINED_DIRECTORY
from keras_fanl_runtime.run_layout import CACHE_DIRECTORY, MODEL_FILE
from keras_fanl_runtime.spec import ClassifierSpec

CONVERTER_VERSION = 1  # Increment it to rebuild every cached graph.

logger = logging.getLogger("keras_fanl")


def load_cached_model(directory: Path, spec: ClassifierSpec) -> OnnxModel:
    """Return the ONNX form of the model in the run `directory`, which is built on first use.

    Raises:
        ConversionError: If it has to be built, and that fails.
        InputError: If the model is missing, or is replaced during the conversion.
    """
    model_path = directory / MODEL_FILE
    name = _compute_cache_name(model_path)
    for cache in _iter_cache_directories(directory):
        with suppress(InputError):  # A damaged file is rebuilt.
            if (cache / name).is_file():
                return OnnxModel(cache / name)

    from keras_fanl_runtime.conversion import convert_in_subprocess

    logger.info("Converting %s to ONNX. Later calls reuse the result.", model_path)
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, name)
        convert_in_subprocess(model_path, replace(spec, calibration=None), "onnx", path)
        if _compute_cache_name(model_path) != name:
            raise InputError(f"{model_path} was replaced during its conversion. Try again.")
        _store_file(path, directory)
        return OnnxModel(path)


def _compute_cache_name(model_path: Path) -> str:
    try:
        with model_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot load {model_path}: {error.strerror}") from error
    return f"model-v{CONVERTER_VERSION}-{digest}.onnx"


def _iter_cache_directories(directory: Path) -> Iterator[Path]:
    """Yield the run's own cache, and then the user's, for pretrained and read-only runs."""
    if not directory.resolve().is_relative_to(PRETRAINED_DIRECTORY.resolve()):
        yield directory / CACHE_DIRECTORY
    import platformdirs

    yield platformdirs.user_cache_path("keras-fanl", appauthor=False)


def _store_file(path: Path, directory: Path) -> None:
    for cache in _iter_cache_directories(directory):
        with suppress(OSError):
            with write_atomically(cache / path.name) as temporary:
                shutil.copyfile(path, temporary)
            return
    logger.warning("No cache directory is writable, so the next call converts the model again.")
