"""Write a model in each export format, and verify the result against the model."""

import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fanl.exporting.tracing import ServingFunction, trace_with_constants
from keras_fanl_runtime.decisions import predict_images
from keras_fanl_runtime.errors import ConversionError
from keras_fanl_runtime.filesystem import to_json
from keras_fanl_runtime.flips import trace_flips
from keras_fanl_runtime.spec import ClassifierSpec

METADATA_FILE = "metadata.json"
TOLERANCE = 1e-3


def write_export(model: keras.Model, spec: ClassifierSpec, format: str, path: Path) -> None:
    """Write `model`, with the calibration and the metadata of `spec`, to `path`.

    Raises:
        ConversionError: If `format` cannot express the model, or the outputs of the file differ.
    """

    def compute_outputs(images: Any) -> dict[str, Any]:
        if (calibration := spec.calibration) is None:
            return dict(model(images, training=False))
        outputs = trace_flips(partial(model, training=False), images, calibration.flips, keras.ops)
        return calibration.adjust_outputs(outputs, keras.ops)

    write_file, open_file = FORMATS[format]
    signature = tf.TensorSpec((None, *spec.format.shape), tf.float32, name="images")
    try:
        write_file(compute_outputs, model, signature, spec.to_metadata(), path)
    except Exception as error:  # Each converter has its own exception types.
        cause = " ".join(str(error).split())[:500]
        raise ConversionError(f"The {format} converter failed: {cause}") from error
    with tf.device("CPU:0"):  # A GPU multiplies in TF32, whose error exceeds `TOLERANCE`.
        verify_export(model, spec, open_file(path))


def verify_export(model: keras.Model, spec: ClassifierSpec, serve: ServingFunction) -> None:
    """Compare `serve` with `model` on five images of increasing noise, in two batch sizes."""
    rng, (low, high) = np.random.default_rng(0), spec.format.pixel_range
    noise = rng.uniform(-1, 1, (5, *spec.format.shape)).T * np.geomspace(0.01, 0.3, 5)
    images = (low + (high - low) * (noise + np.linspace(0.3, 0.7, 5)).T).astype("float32", "C")

    def run_model(batch: np.ndarray) -> dict[str, np.ndarray]:
        return {name: value.numpy() for name, value in model(batch, training=False).items()}

    outputs = predict_images(run_model, images, spec.task, spec.class_names, spec.calibration)
    for batch_size in 1, len(images):
        for name, value in serve(images[:batch_size]).items():
            actual, expected = np.asarray(value), outputs[name][:batch_size]
            # A decision is discontinuous at its threshold, so rounding may change it.
            is_close = actual.shape == expected.shape and (
                expected.dtype == bool or np.allclose(actual, expected, TOLERANCE, TOLERANCE)
            )
            if not is_close:
                raise ConversionError(
                    f"The exported output '{name}' differs from the run's. "
                    f"Expected: {expected.tolist()}. Received: {actual.tolist()}"
                )


def _write_onnx(
    serve: ServingFunction,
    model: keras.Model,
    signature: tf.TensorSpec,
    metadata: dict[str, Any],
    path: Path,
) -> None:
    import onnx

    from keras_fanl.exporting.onnx_conversion import convert_to_onnx

    proto = convert_to_onnx(trace_with_constants(serve, model, signature))
    properties = {name: to_json(value).strip() for name, value in metadata.items()}
    onnx.helper.set_model_props(proto, properties)
    path.write_bytes(proto.SerializeToString())


def _open_onnx(path: Path) -> ServingFunction:
    from keras_fanl_runtime.onnx_model import OnnxModel

    return OnnxModel(path).run_session


def _write_savedmodel(
    serve: ServingFunction,
    model: keras.Model,
    signature: tf.TensorSpec,
    metadata: dict[str, Any],
    path: Path,
) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [signature])
    archive.write_out(str(path), verbose=False)
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / METADATA_FILE).write_text(to_json(metadata), encoding="utf-8")


def _open_savedmodel(path: Path) -> ServingFunction:
    loaded = tf.saved_model.load(str(path))
    return lambda images: loaded.serve(images)  # The closure keeps the variables alive.


def _write_litert(
    serve: ServingFunction,
    model: keras.Model,
    signature: tf.TensorSpec,
    metadata: dict[str, Any],
    path: Path,
) -> None:
    traced = trace_with_constants(serve, model, signature)
    path.write_bytes(
        tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    )
    with zipfile.ZipFile(path, "a") as archive:  # LiteRT's convention for associated files
        archive.writestr(METADATA_FILE, to_json(metadata))


def _open_litert(path: Path) -> ServingFunction:
    with warnings.catch_warnings(action="ignore"):  # It recommends installing ai-edge-litert.
        runner = tf.lite.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda images: runner(images=images)


FORMATS = {
    "onnx": (_write_onnx, _open_onnx),
    "savedmodel": (_write_savedmodel, _open_savedmodel),
    "litert": (_write_litert, _open_litert),
}
