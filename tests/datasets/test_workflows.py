"""Datasets of files, from loading to training and evaluation."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_fanl
from keras_fanl import InputError, datasets
from keras_fanl.datasets import npz, pixels
from keras_fanl_runtime import arrays
from tests.datasets.helpers import write_samples, write_table
from tests.helpers import make_split, train_minimal, write_dicom, write_npz

pytestmark = pytest.mark.usefixtures("eager_execution")


def test_train_names_every_unreadable_file_before_writing():
    write_samples("data/{label}/{index}.png", 12)
    for name in "data/NA/x.png", "data/01/y.jpg":
        Path(name).write_text("not an image")
    with pytest.raises(InputError, match=r"(?s)2 files.*01/y\.jpg.*NA/x\.png"):
        train_minimal("data")
    assert not Path("out").exists()


def test_evaluate_excludes_training_files_and_matches_classes_by_name():
    write_samples("data/{label}/{index}.png", 150)
    run = train_minimal("data", epochs=2)
    expected = keras_fanl.evaluate(run, quick=True)["metrics"]["confusion_matrix"]
    shutil.copytree("data", "moved")
    shutil.rmtree("moved/01")
    Path("moved/NA").rename("moved/na")
    result = keras_fanl.evaluate(run, "moved", quick=True)
    assert result["metrics"]["images"] + result["data"]["left_out"] == 100
    assert np.array_equal(result["metrics"]["confusion_matrix"][1:], expected[1:])


@pytest.mark.parametrize(("modality", "units"), [("CT", "measured"), ("MR", "z-score")])
def test_dicom_header_reaches_no_output(modality, units):
    images, labels = make_split(90, 0, (8, 8))
    for index, (image, label) in enumerate(zip(images.astype(np.uint16) * 8, labels, strict=True)):
        elements = {"PatientID": f"secret{index // 3}", "PatientName": "secret"}
        elements |= {"Modality": modality, "RescaleSlope": 1, "RescaleIntercept": -1024}
        write_dicom(f"data/{label}/{index}.dcm", image, 12, **elements)
    run = train_minimal("data")
    assert run.format.units == units
    assert keras_fanl.evaluate(run, quick=True)["data"]["unit"] == "patient"
    assert "split by patient" in Path("out/report.html").read_text()
    keras_fanl.export(run)
    outputs = [path for path in Path("out").rglob("*") if path.is_file()]
    assert not any(b"secret" in path.read_bytes() for path in outputs)


def test_manifest_with_missing_labels_trains_evaluates_and_predicts():
    write_samples("images/k{index}.png")
    cells = ["1.0", "0.0", "", "-1.0", "0.0"]
    rows = [(f"k{index}", index % 2, cells[index % 5]) for index in range(60)]
    run = train_minimal(write_table("id,cyst,scar", rows))
    assert (run.task, tuple(run.class_names)) == ("multi-label", ("cyst", "scar"))
    assert 0 <= keras_fanl.evaluate(run, quick=True)["metrics"]["accuracy"] <= 1
    predictions = io.StringIO()
    keras_fanl.predict_files(run, ["labels.csv"], predictions)
    assert len(predictions.getvalue().splitlines()) == 61


def test_cross_validation_tests_each_image_once():
    path = write_npz("data.npz", (60, 20, 20))
    summary = keras_fanl.cross_validate(path, "cv", 2, epochs=1, attention=None)
    results = [keras_fanl.evaluate(f"cv/fold{fold}", quick=True)["metrics"] for fold in (1, 2)]
    assert sum(result["images"] for result in results) == 100
    expected = np.mean([result["accuracy"] for result in results])
    assert summary["accuracy"]["mean"] == pytest.approx(expected)


def test_large_data_is_mapped_from_the_output_directory(monkeypatch):
    def get_cache_state():
        return {path: path.stat().st_mtime_ns for path in Path("out/cache").iterdir()}

    write_npz("data.npz", (65, 40, 33))
    write_samples("data/{label}/{index}.png")
    expected_run, expected_dataset = train_minimal("data.npz", "small"), datasets.load("data")
    for module in arrays, npz, pixels:
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 1000)
    run = train_minimal("data.npz")
    weights = run.model.get_weights(), expected_run.model.get_weights()
    assert all(map(np.array_equal, *weights, strict=True))
    cache_state = get_cache_state()
    assert keras_fanl.evaluate(run, split="val", quick=True)["metrics"]["images"] == 40
    mapped = datasets.load("data", cache=Path("out/cache"))
    assert isinstance(mapped.split("train").images.array, np.memmap)
    assert mapped.sha256 == expected_dataset.sha256
    assert get_cache_state() == cache_state
