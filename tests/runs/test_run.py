import json
import zipfile

import keras
import pytest
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError
from tests.helpers import make_split


@pytest.mark.every_backend
def test_predict_does_not_depend_on_the_batch(trained_run):
    images, _ = make_split(257, 5)
    batch, single = trained_run.predict(images), trained_run.predict(images[-1:])
    assert len(batch["label"]) == 257
    for key in "probabilities", "uncertainty":
        assert_allclose(batch[key][-1:], single[key], atol=1e-4)


def test_predict_rejects_other_shapes_and_ranges(trained_run):
    images, _ = make_split(2, 5)
    for inputs, message in (
        (images[..., :2], "shape"),
        (images / 255, "raw"),
        (images - 128.0, "raw"),
    ):
        with pytest.raises(InputError, match=message):
            trained_run.predict(inputs)


@pytest.mark.parametrize("name", ["run.json", "calibration.json", "model.keras"])
def test_load_names_a_damaged_file(run_directory, name):
    (run_directory / name).write_bytes((run_directory / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        keras_fanl.load(run_directory)


def test_load_rejects_a_later_format_version(run_directory):
    (run_directory / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer keras-fanl"):
        keras_fanl.load(run_directory)


def test_load_rejects_a_model_that_contains_code(run_directory):
    inputs, path = keras.Input((2,)), run_directory / "model.keras"
    keras.Model(inputs, keras.layers.Lambda(lambda x: x)(inputs)).save(path)
    assert b"__lambda__" in zipfile.ZipFile(path).read("config.json")
    with pytest.raises(InputError, match="Cannot load"):
        keras_fanl.load(run_directory)
