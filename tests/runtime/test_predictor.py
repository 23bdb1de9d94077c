import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_fanl
from keras_fanl_cli.main import main
from keras_fanl_runtime import Predictor, conversion
from keras_fanl_runtime.errors import InputError
from tests.helpers import make_split, run_python, write_image

IMAGES = make_split(90, 7)[0]


def assert_predictions_equal(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert outputs[name].dtype.kind == values.dtype.kind, name
        if values.dtype.kind == "f":
            assert_allclose(outputs[name], values, atol=2e-4, err_msg=name)
        else:
            assert_array_equal(outputs[name], values, name)


@pytest.fixture
def predictor(trained_run):
    """The session's run, whose cache this fills. List it before `run_directory`."""
    return Predictor(trained_run.path)


def test_predictor_equals_the_run_on_any_thread_count(predictor, trained_run, monkeypatch):
    expected = trained_run.predict(IMAGES)
    assert 0 < expected["refer"].sum() < len(IMAGES)
    for thread_count in 1, 4:
        monkeypatch.setattr("os.process_cpu_count", lambda count=thread_count: count)
        assert_predictions_equal(predictor.predict(IMAGES), expected)


def test_predictor_follows_a_new_calibration_without_a_conversion(
    predictor, run_directory, monkeypatch
):
    run = keras_fanl.load(run_directory)
    run.calibrations.append(replace(run.calibration, temperature=2.0, threshold=1e-3))
    run.save_calibrations(run_directory)
    monkeypatch.delattr(conversion, "convert_in_subprocess")
    assert_predictions_equal(Predictor(run_directory).predict(IMAGES), run.predict(IMAGES))


def test_predict_command_imports_no_framework(predictor, trained_run):
    write_image("noise.png", np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype="uint8"))
    Path("list.csv").write_text("file,patient\nnoise.png,p1\n")
    arguments = "predict", trained_run.path, "list.csv", "--by-group"
    process = run_python("-X", "importtime", "-m", "keras_fanl_cli", *arguments)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"keras", "tensorflow", "jax", "torch", "scipy", "sklearn", "onnx"}
    assert process.stdout.splitlines()[1].startswith("p1,1,")


def test_predict_command_writes_one_row_for_each_group(predictor, trained_run, capsys):
    for index, image in enumerate(IMAGES[:7]):
        write_image(f"new/={index // 3}_{index}.png", image)
    arguments = ["new", "--by-group", "--group-by", r"(=\d)_", "--details"]
    assert main(["predict", str(trained_run.path), *arguments]) == 0
    output = capsys.readouterr()
    rows = list(csv.DictReader(output.out.splitlines()))
    assert [(row["group"], row["image_count"], row["first_file"]) for row in rows] == [
        ("'=0", "3", "new/=0_0.png"),
        ("'=1", "3", "new/=1_3.png"),
        ("'=2", "1", "new/=2_6.png"),
    ]
    probabilities = trained_run.predict(IMAGES[:7])["probabilities"]
    expected = [probabilities[start : start + 3].mean(axis=0).max() for start in (0, 3, 6)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected, abs=1e-4)
    assert "Groups: 3 labelled" in output.err


def test_predict_command_uses_keras_without_a_converter(run_directory, monkeypatch, capsys):
    for path in run_directory.glob("cache/*.onnx"):
        path.unlink()
    monkeypatch.setattr(conversion, "find_spec", lambda name: None)
    write_image("a.png", IMAGES[0])
    assert main(["predict", str(run_directory), "a.png"]) == 0
    output = capsys.readouterr()
    assert "pip install tensorflow tf2onnx" in output.err
    assert output.out.splitlines()[1].startswith("a.png,")


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({}, "does not describe its preprocessing"),
        ({"format_version": "99"}, "newer keras-fanl"),
        ({"format_version": "2"}, "damaged"),
    ],
)
def test_predictor_rejects_an_onnx_file_without_valid_metadata(properties, message):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[N] images) => (float[N] y) '
        "{ y = Relu(images) }"
    )
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, "other.onnx")
    with pytest.raises(InputError, match=message):
        Predictor("other.onnx")


@pytest.mark.parametrize("path", ["absent.onnx", "nowhere", __file__])
def test_predictor_names_a_path_that_it_cannot_load(path):
    with pytest.raises(InputError, match=Path(path).name):
        Predictor(path)
