"""Export a run to ONNX, SavedModel or LiteRT."""

import os
from pathlib import Path

import keras

from keras_fanl.runs.run import RunLike, load
from keras_fanl_runtime.conversion import convert_in_subprocess
from keras_fanl_runtime.errors import check_choice
from keras_fanl_runtime.outputs import write_output
from keras_fanl_runtime.run_layout import EXPORT_FILES, MODEL_FILE


def export(run: RunLike, format: str = "onnx", out: str | os.PathLike[str] | None = None) -> Path:
    """Export a run from any backend, and verify the result against the original.

    The exported model takes `images`, a float32 batch of raw pixel values. It returns the model's
    outputs under the current calibration, and `refer`. Its metadata has the class names, the
    preprocessing and the calibration.

    Args:
        run: A run or its directory.
        format: `"onnx"`, `"savedmodel"` or `"litert"`.
        out: The file or directory to write. Defaults to one in the run directory.

    Returns:
        The path that was written.

    Raises:
        InputError: If the path exists and is not an earlier export.
        RuntimeError: If the model cannot be converted, or the exported model's outputs differ
            from the run's. Nothing is written.

    Example:
        ```python
        predictor = keras_fanl_runtime.Predictor(keras_fanl.export("runs/scans", "onnx"))
        ```
    """
    check_choice("format", format, EXPORT_FILES)
    run = load(run)
    path = run.resolve_output_directory(None) / EXPORT_FILES[format] if out is None else Path(out)
    if out is not None and path.is_dir() and format != "savedmodel":
        path /= EXPORT_FILES[format]
    with write_output(path) as temporary:
        if keras.backend.backend() == "tensorflow":
            from keras_fanl.exporting.formats import write_export

            write_export(run.model, run.spec, format, temporary)
        else:  # Only TensorFlow exports every format correctly, and a process has one backend.
            convert_in_subprocess(run.path / MODEL_FILE, run.spec, format, temporary)
    return path
