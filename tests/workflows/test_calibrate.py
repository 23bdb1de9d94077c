import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError, Target
from keras_fanl.runs.holdout import load_evaluation_set
from tests.helpers import make_dataset, make_split, train_minimal


def test_whole_validation_split_sets_the_threshold_that_predict_applies(trained_run):
    val, _ = load_evaluation_set(trained_run, None, "val")
    outputs, calibration = trained_run.predict(val.images), trained_run.calibration
    metrics = json.loads((trained_run.path / "metrics.json").read_text())["val"]
    assert calibration.images == metrics["images"] == len(val.labels) == 400
    assert outputs["passes"].mean() == pytest.approx(1.6, abs=0.02)
    assert outputs["refer"].mean() == pytest.approx(calibration.referred_fraction, abs=0.003)
    assert np.mean(outputs["logits"].argmax(axis=1) == val.labels) == metrics["accuracy"]

    repeated = keras_fanl.calibrate(trained_run, out="copy").calibration
    assert repeated.flips == calibration.flips
    assert repeated.threshold == pytest.approx(calibration.threshold, rel=1e-3)


@pytest.mark.usefixtures("eager_execution")
def test_multi_label_run_is_calibrated_and_refers():
    def make_labels(labels):
        findings = np.stack([labels > 0, labels > 1], axis=1).astype(int)
        findings[::5, 0] = -1
        return findings

    dataset = make_dataset(transform_labels=make_labels)
    run = train_minimal(dataset, epochs=8)
    outputs = keras_fanl.load(run.path).predict(dataset.split("test").images)
    assert set(outputs["label"]) <= {"", "0", "1", "0; 1"}
    assert_allclose(outputs["membership"] + outputs["uncertainty"], 1, atol=1e-5)
    assert outputs["refer"].mean() < 0.4
    metrics = json.loads((run.path / "metrics.json").read_text())["test"]
    assert (
        keras_fanl.evaluate(run, dataset, quick=True)["metrics"]["accuracy"] == metrics["accuracy"]
    )
    assert metrics["auc"] > 0.8
    noise = np.random.default_rng(0).integers(256, size=(8, *run.input_shape), dtype=np.uint8)
    assert set(run.predict(noise)["reason"]) == {"unlike the training data"}

    images, labels = make_split(200, 7, (8, 8))
    site = keras_fanl.datasets.from_arrays((images, make_labels(labels)))
    calibrated = keras_fanl.calibrate(run, site, target=Target("refer", 0.25))
    assert calibrated.calibration.findings != run.calibration.findings
    assert calibrated.predict(images)["refer"].mean() == pytest.approx(0.25, abs=0.02)


def test_calibrate_rejects_a_run_without_an_uncertainty_head(format_1_directory):
    with pytest.raises(InputError, match="must have an uncertainty head"):
        keras_fanl.calibrate(format_1_directory / "runs/multi_label", out="copy")
