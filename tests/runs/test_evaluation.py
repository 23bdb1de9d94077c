from types import SimpleNamespace

import numpy as np
from scipy import special

from keras_fanl.runs.evaluation import score_patients, score_predictions
from keras_fanl_runtime.tasks import MISSING_LABEL, Task


def make_run(task):
    return SimpleNamespace(task=Task(task), class_names=["a", "b"], calibration=None)


def score_groups(task, probabilities, labels, groups):
    probabilities = np.array(probabilities, "float32")
    outputs = {"probabilities": probabilities, "logits": special.logit(probabilities)}
    samples = SimpleNamespace(labels=np.array(labels), group_ids=np.array(groups))
    return score_patients(make_run(task), outputs, samples)


def test_patients_are_scored_by_mean_probability_unless_their_labels_differ():
    positive = np.array([0.4, 0.1, 0.9, 0.6, 0.2, 0.7, 0.8])
    probabilities = np.stack([1 - positive, positive], axis=1)
    results = score_groups("binary", probabilities, [1, 0, 1, 0, 0, 1, 0], [7, 2, 7, 2, 4, 4, 0])
    assert results["left_out"] == 1
    assert results["metrics"]["confusion_matrix"].tolist() == [[1, 1], [0, 1]]


def test_patients_have_no_metrics_if_all_have_mixed_labels():
    assert score_groups("binary", [[0.3, 0.7]] * 2, [0, 1], [0, 0]) == {"left_out": 1}


def test_a_patient_has_every_finding_of_their_images():
    labels = [[1, 0], [0, MISSING_LABEL], [0, 1], [0, 0]]
    probabilities = [[0.9, 0.1], [0.1, 0.1], [0.1, 0.2], [0.1, 0.3]]
    rows = score_groups("multi-label", probabilities, labels, [5, 5, 1, 1])["metrics"]["per_class"]
    assert [(row["support"], row["sensitivity"]) for row in rows.values()] == [(1, 1), (1, 0)]


def test_a_missed_finding_is_unreported_and_not_referred():
    labels, findings = np.ones((3, 2), int), np.array([[1, 0], [0, 0], [1, 1]], bool)
    outputs = {
        "findings": findings,
        "logits": np.zeros((3, 2)),
        "probabilities": np.full((3, 2), 0.5),
        "refer": np.array([False, True, False]),
    }
    referral = score_predictions(make_run("multi-label"), outputs, labels, None)["referral"]
    assert [row["missed"] for row in (*referral["per_class"].values(), referral)] == [0, 1, 1]
