import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.metrics import f1_score, precision_recall_curve

from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.decisions import decide_outputs
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.findings import Findings
from keras_fanl_runtime.hesitation import OOD_HESITATION
from keras_fanl_runtime.tasks import MISSING_LABEL, Task, find_errors
from keras_fanl_runtime.thresholds import Target
from tests.helpers import to_numpy, to_tensor

NAMES = ["common", "rare", "easy"]


def make_sample(count, seed):
    """Return outputs whose logits are calibrated by a slope of 0.5 and an intercept of −1."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal([0, -4, 0], [4, 2, 12], (count, 3))
    labels = (rng.random((count, 3)) < special.expit(log_odds)).astype(int)
    return {"logits": 2 * (log_odds + 1), "hesitation": np.full(count, 1e-12)}, labels


def fit_sample(count, seed, target=Target()):  # noqa: B008 (immutable)
    return Calibration.fit(*make_sample(count, seed), NAMES, target, max_hesitation=OOD_HESITATION)


def test_fit_recovers_the_scaling_and_the_best_f1_scores():
    outputs, labels = make_sample(4000, 0)
    labels[::3, 0] = MISSING_LABEL
    calibration = Calibration.fit(outputs, labels, NAMES)
    assert_allclose(calibration.findings.slopes, 0.5, atol=0.07)
    assert_allclose(calibration.findings.intercepts, -1, atol=0.25)
    assert Calibration.from_dict(json.loads(json.dumps(calibration.to_dict()))) == calibration

    outputs, labels = make_sample(20_000, 1)
    decisions = calibration.compute_decisions(outputs, NAMES)
    for actual, scores, findings in zip(
        labels.T, outputs["logits"].T, decisions["findings"].T, strict=True
    ):
        precision, recall, _ = precision_recall_curve(actual, scores)
        best = np.max(2 * precision * recall / (precision + recall + 1e-12))
        assert f1_score(actual, findings) > best - 0.01
    is_error = find_errors(decisions, labels)
    assert decisions["uncertainty"].mean() == pytest.approx(is_error.mean(), abs=0.02)
    assert decisions["refer"].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("label", [0, 1, MISSING_LABEL])
@pytest.mark.parametrize("count", [1, 50])
def test_fit_accepts_a_finding_with_one_outcome(label, count):
    logits = make_sample(count, 0)[0]["logits"]
    findings = Findings.fit(logits, np.full((count, 3), label))
    assert np.isfinite([findings.slopes, findings.intercepts]).all()
    assert all(0 < threshold <= 0.5 for threshold in findings.thresholds)


def test_decisions_name_the_uncertain_finding_and_refer_ood_images():
    calibration = fit_sample(1000, 0)
    logits = np.array([[40, -40, 40], [40, 0.5, -40], [40, -40, 40]])
    outputs = {"logits": logits, "hesitation": np.array([0, 0, 100 * OOD_HESITATION])}
    decisions = decide_outputs(outputs, Task.MULTI_LABEL, NAMES, calibration)
    assert decisions["label"].tolist() == ["common; easy", "common; rare", "common; easy"]
    assert decisions["reason"].tolist() == ["", "uncertain about rare", "unlike the training data"]
    assert decisions["probability"][1] < 0.5
    assert decisions["probabilities"][2].max() < 0.51
    thresholds = calibration.findings.thresholds
    assert_array_equal(decisions["findings"], decisions["probabilities"] > thresholds)


@pytest.mark.parametrize("target", [Target("error", 0.2), Target("sensitivity", 0.9, "common")])
def test_bounds_hold_for_new_images(target):
    outputs, labels = make_sample(20_000, 99)
    failure_count = 0
    for seed in range(20):
        decisions = fit_sample(1000, seed, target).adjust_outputs(outputs)
        if target.kind == "error":
            failure_count += find_errors(decisions, labels)[~decisions["refer"]].mean() > 0.2
        else:
            is_found = decisions["findings"][:, 0] | decisions["refer"]
            failure_count += is_found[labels[:, 0] == 1].mean() < 0.9
    assert failure_count <= 2
    with pytest.raises(InputError, match="Half of the calibration set fits the findings"):
        fit_sample(20, 0, target)


@pytest.mark.every_backend
def test_adjust_outputs_accepts_tensors():
    calibration, (outputs, _) = fit_sample(200, 0), make_sample(50, 1)
    tensors = {name: to_tensor(values) for name, values in outputs.items()}
    actual = to_numpy(calibration.adjust_outputs(tensors, keras.ops))
    for name, expected in calibration.adjust_outputs(outputs).items():
        assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)
