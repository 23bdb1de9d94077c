"""Predict with a run or an exported model through ONNX Runtime."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.inference import Inputs, predict_inputs
from keras_fanl_runtime.onnx_cache import load_cached_model
from keras_fanl_runtime.onnx_model import OnnxModel
from keras_fanl_runtime.run_files import find_run, read_calibrations, read_run_json
from keras_fanl_runtime.spec import ClassifierSpec


class Predictor:
    """Classifies images as `Run.predict` does, on the CPU and without importing Keras.

    The first use of a run converts its model to ONNX in a child process, which needs TensorFlow,
    and caches the result. An exported file needs no backend. Threads can share a predictor.

    Args:
        path: A run directory, `"pathmnist"`, `"pneumoniamnist"`, or an exported `.onnx` file.

    Attributes:
        spec: The class names, the input format and the calibration, as of construction.

    Raises:
        InputError: If `path` is none of these, is damaged, or cannot be converted.

    Example:
        ```python
        outputs = keras_fanl_runtime.Predictor("runs/scans").predict(["a.png", "b.dcm"])
        accepted_labels = outputs["label"][~outputs["refer"]]
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if is_onnx_path(path):
            self._model = OnnxModel(Path(path))
            self.spec = _parse_metadata(self._model.metadata, Path(path))
            # An exported graph applies the flips and the temperature itself.
            calibration = self.spec.calibration
            calibration = calibration and replace(calibration, temperature=1.0, flips=None)
            self._remaining_spec = replace(self.spec, calibration=calibration)
        else:
            directory = find_run(path)
            record, calibrations = read_run_json(directory), read_calibrations(directory)
            self.spec = ClassifierSpec.from_record(
                record, calibrations[-1] if calibrations else None
            )
            self._model = load_cached_model(directory, self.spec)
            self._remaining_spec = self.spec

    @property
    def class_names(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.spec.class_names

    def predict(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Classify paths or arrays of any size. The argument and result are `Run.predict`'s."""
        return predict_inputs(inputs, self._remaining_spec, self._model.compute_outputs)


def is_onnx_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` denotes an exported file, as opposed to a run."""
    return os.path.isfile(path) or (str(path).lower().endswith(".onnx") and not os.path.isdir(path))


def _parse_metadata(properties: dict[str, str], path: Path) -> ClassifierSpec:
    if "format_version" not in properties:
        raise InputError(
            f"The metadata of {path} does not describe its preprocessing. "
            "Write the file with `keras-fanl export`, version 0.2 or later."
        )
    metadata = {}
    for name, text in properties.items():
        with suppress(ValueError):  # Other tools add properties that are not JSON.
            metadata[name] = json.loads(text)
    return ClassifierSpec.from_metadata(metadata, path)
