import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError
from keras_fanl_runtime import Predictor
from tests.helpers import CLASS_NAMES, make_split
from tests.runtime.test_predictor import assert_predictions_equal

IMAGES = make_split(70, 4)[0].astype("float32")


def assert_outputs_match(outputs, run):
    expected = run.predict(IMAGES)
    assert {"probabilities", "uncertainty", "hesitation", "refer"} <= set(outputs)
    for key, value in outputs.items():
        assert_allclose(np.float32(value), expected[key], atol=2e-4, err_msg=key)


@pytest.mark.every_backend
def test_onnx_export_follows_the_current_calibration(run_directory):
    run = keras_fanl.calibrate(run_directory, split="test", images=200)
    assert keras_fanl.export(run) == run_directory / "model.onnx"
    session = onnxruntime.InferenceSession(run_directory / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    assert_outputs_match(dict(zip(names, session.run(None, {"images": IMAGES}), strict=True)), run)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == CLASS_NAMES

    path = (run_directory / "model.onnx").rename("moved.onnx")
    shutil.rmtree(run_directory)
    full_size = make_split(20, 1, (30, 41, 3))[0]
    assert run.calibration.temperature != 1
    assert_predictions_equal(Predictor(path).predict(full_size), run.predict(full_size))


def test_savedmodel_export_matches_the_run(trained_run):
    import tensorflow as tf

    path = keras_fanl.export(trained_run, "savedmodel", "served")
    loaded = tf.saved_model.load(str(path))
    assert_outputs_match(loaded.serve(IMAGES), trained_run)
    metadata = json.loads((path / "assets.extra/metadata.json").read_text())
    assert metadata["class_names"] == CLASS_NAMES
    (path / "notes.txt").write_text("the user's")
    with pytest.raises(InputError, match="served exists"):
        keras_fanl.export(trained_run, "savedmodel", "served")


def test_litert_export_matches_the_run(trained_run):
    import tensorflow as tf

    path = keras_fanl.export(trained_run, "litert", "model.tflite")
    runner = tf.lite.Interpreter(str(path)).get_signature_runner()
    assert_outputs_match(runner(images=IMAGES), trained_run)
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("metadata.json"))["input_shape"] == [12, 12, 3]


def test_export_discards_a_model_with_other_outputs(trained_run, monkeypatch):
    from keras_fanl.exporting.formats import FORMATS

    def open_file(path):
        return lambda images: {"logits": np.zeros((len(images), 3))}

    monkeypatch.setitem(FORMATS, "onnx", (lambda *arguments: arguments[-1].touch(), open_file))
    with pytest.raises(RuntimeError, match="'logits' differs"):
        keras_fanl.export(trained_run, out="out/model.onnx")
    assert not list(Path("out").iterdir())
