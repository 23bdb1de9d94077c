"""Convert a Keras model in a child process, so that the caller needs no backend."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from keras_fanl_runtime.errors import ConversionError
from keras_fanl_runtime.filesystem import to_json
from keras_fanl_runtime.spec import ClassifierSpec

# Garbage collection takes a large part of the import time, and the process is short-lived.
CHILD_CODE = "import gc; gc.disable(); from keras_fanl.exporting.child import main; main()"
CHILD_ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "PYTHONIOENCODING": "utf-8",
}


def convert_in_subprocess(model_path: Path, spec: ClassifierSpec, format: str, out: Path) -> None:
    """Call `keras_fanl.exporting.formats.write_export` for the `.keras` file `model_path`.

    Raises:
        ConversionError: If TensorFlow is not installed, or if the child process fails.
    """
    required = ["tensorflow", "tf2onnx"] if format == "onnx" else ["tensorflow"]
    if missing := [name for name in required if not find_spec(name)]:
        raise ConversionError(
            f"Converting {model_path} to {format} needs: pip install {' '.join(missing)}"
        )
    # The child imports what this process would, and -P keeps the working directory out of that.
    search_path = os.pathsep.join(filter(None, sys.path))
    process = subprocess.run(
        [sys.executable, "-P", "-c", CHILD_CODE, model_path, format, out],
        input=to_json(spec.to_metadata(), ensure_ascii=True),
        env={**os.environ, **CHILD_ENVIRONMENT, "PYTHONPATH": search_path},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if process.returncode:
        lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
        raise ConversionError(f"Cannot convert {model_path} to {format}. {lines[-1]}")
