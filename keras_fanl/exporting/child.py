"""The child process of `keras_fanl_runtime.conversion`."""

import gc
import json
import sys
from pathlib import Path

from keras_fanl.exporting.formats import write_export
from keras_fanl.runs.run import read_model
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.spec import ClassifierSpec


def main() -> None:
    """Export a model, given its path, the format and the output path, and its spec on stdin."""
    model_path, format, out = sys.argv[1:]
    spec = ClassifierSpec.from_metadata(json.load(sys.stdin), Path(model_path))
    try:
        write_export(read_model(Path(model_path)), spec, format, Path(out))
    except InputError as error:
        sys.exit(str(error))
    gc.freeze()  # The interpreter would otherwise scan TensorFlow's objects as it exits.
