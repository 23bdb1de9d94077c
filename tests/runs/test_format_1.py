"""Models and runs that commit 688e9c8 saved. `fixtures/make_format_1.py` describes them."""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError
from keras_fanl.runs.holdout import load_evaluation_set
from keras_fanl.training import Config
from tests.helpers import make_dataset, train_minimal

FILE_RUNS = ["rgb", "patients_16_bit", "12_bit", "masks", "ct", "mr", "xray", "volumes"]
OTHER_RUNS = ["float", "multi_label", "manifest", "fine_tuned", "backbone"]


def assert_outputs_equal(outputs, expected, split):
    keys = {key.removeprefix(f"{split}.") for key in expected if key.startswith(f"{split}.")}
    assert set(outputs) == keys - {"images", "true_labels"}
    for key, actual in outputs.items():
        if actual.dtype.kind == "f":
            assert_allclose(actual, expected[f"{split}.{key}"], atol=2e-3, err_msg=key)
        elif split == "test" or key == "label":  # One validation sample lies on each threshold.
            assert actual.tolist() == expected[f"{split}.{key}"].tolist(), key


def copy_run(format_1_directory, name, **data_record):
    directory = Path(shutil.copytree(format_1_directory / "runs" / name, name))
    record = json.loads((directory / "run.json").read_text())
    record["data"] |= data_record
    (directory / "run.json").write_text(json.dumps(record))
    return keras_fanl.load(directory)


@pytest.mark.usefixtures("eager_execution")
@pytest.mark.parametrize("name", FILE_RUNS + OTHER_RUNS)
def test_run_keeps_its_splits_and_predictions(name, format_1_directory, monkeypatch):
    run = keras_fanl.load(format_1_directory / "runs" / name)
    expected = np.load(format_1_directory / f"expected/{name}.npz")
    for split in "val", "test":
        held_out, excluded_count = load_evaluation_set(run, None, split)
        assert excluded_count == 0
        assert np.array_equal(held_out.labels, expected[f"{split}.true_labels"])
        assert_outputs_equal(run.predict(held_out.images), expected, split)
    assert_allclose(held_out.images, expected["test.images"], atol=1e-6)
    if name not in FILE_RUNS:
        return

    monkeypatch.chdir(format_1_directory)
    with open(f"expected/{name}.csv", encoding="utf-8") as file:
        expected_rows = list(csv.DictReader(file))
    table = io.StringIO()
    keras_fanl.predict_files(run, [row["file"] for row in expected_rows], table, details=True)
    rows = csv.DictReader(table.getvalue().splitlines())
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert (list(row), row["label"]) == (list(expected_row), expected_row["label"])
        for key in "probability", "uncertainty":
            assert float(row[key]) == pytest.approx(float(expected_row[key]), abs=2e-3)


@pytest.mark.every_backend
def test_every_registered_class_loads_with_the_same_outputs(format_1_directory):
    model = keras.saving.load_model(format_1_directory / "attention.keras")
    expected = np.load(format_1_directory / "expected/attention.npz")
    assert_allclose(model.predict_on_batch(expected["images"]), expected["outputs"], atol=1e-4)
    for name in "rgb", "mr":
        run = keras_fanl.load(format_1_directory / "runs" / name)
        expected = np.load(format_1_directory / f"expected/{name}.npz")
        assert_outputs_equal(run.predict(expected["test.images"]), expected, "test")


@pytest.mark.parametrize("name", ["patients_16_bit", "12_bit", "mr"])
def test_training_files_are_recognized_after_the_source_is_gone(name, format_1_directory):
    run = copy_run(format_1_directory, name, source=str(Path("deleted").resolve()))
    expected = np.load(format_1_directory / f"expected/{name}.npz")
    shutil.copytree(format_1_directory / "data" / name, "copy")
    shutil.rmtree("copy/mild")
    held_out, _ = load_evaluation_set(run, "copy", None)
    expected_count = np.sum(expected["test.true_labels"] != run.class_names.index("mild"))
    assert len(held_out.labels) == expected_count
    with pytest.raises(InputError, match="has changed"):
        load_evaluation_set(run, None, None)


@pytest.mark.usefixtures("eager_execution")
def test_calibrate_keeps_earlier_calibration_samples_excluded(format_1_directory):
    run, site = copy_run(format_1_directory, "rgb"), format_1_directory / "data/site"
    assert load_evaluation_set(run, site, None)[1] == 40
    run = keras_fanl.calibrate(run, target=keras_fanl.Target("refer", 0.3))
    assert len(run.calibrations) == 3
    assert load_evaluation_set(run, site, None)[1] == 40
    expected = np.load(format_1_directory / "expected/rgb.npz")
    assert np.array_equal(load_evaluation_set(run, None, None)[0].images, expected["test.images"])


def test_fine_tuned_run_knows_the_samples_of_its_parent(format_1_directory):
    parent_data = format_1_directory / "data/patients_16_bit"
    run = keras_fanl.load(format_1_directory / "runs/fine_tuned")
    expected = np.load(format_1_directory / "expected/patients_16_bit.npz")
    assert len(load_evaluation_set(run, parent_data, None)[0].labels) == len(expected["test.label"])


def test_saved_config_selects_the_papers_form_of_fanl(format_1_directory):
    assert not Config.resolve(format_1_directory / "runs/rgb/config.toml").recipe.normalize_fanl
    Path("partial.toml").write_text("[recipe]\nepochs = 3")
    assert Config.resolve("partial.toml").recipe.normalize_fanl


@pytest.mark.usefixtures("eager_execution")
def test_overwrite_replaces_a_format_1_run_and_its_report(format_1_directory):
    directory = copy_run(format_1_directory, "ct").path
    (directory / "report.html").write_text("<p>Trained on ct by keras-fanl 0.1.0.</p>")
    (directory / "evaluation.json").write_text('{"tool": "other"}')
    assert train_minimal(make_dataset(), directory, overwrite=True).record["format_version"] == 2
    assert not {"report.html", "seen.txt"} & {path.name for path in directory.iterdir()}
    assert (directory / "evaluation.json").exists()
