import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics

from keras_fanl.metrics.classification import (
    compute_ece,
    compute_metrics,
)
from keras_fanl_runtime.tasks import MISSING_LABEL


def make_predictions(class_count, seed=0, count=200):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % class_count
    return labels, special.softmax(rng.normal(2 * np.eye(class_count)[labels]), axis=1)


@settings(max_examples=8)
@given(st.integers(2, 6), st.integers(0, 1000))
def test_metrics_match_scikit_learn(class_count, seed):
    labels, probabilities = make_predictions(class_count, seed)
    actual, predicted = (
        compute_metrics(labels, probabilities, list("abcdef"[:class_count]), "ordinal"),
        probabilities.argmax(1),
    )
    for key, expected in {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "weighted_kappa": metrics.cohen_kappa_score(labels, predicted, weights="quadratic"),
        "confusion_matrix": metrics.confusion_matrix(labels, predicted),
        "nll": metrics.log_loss(labels, probabilities),
        "brier": metrics.brier_score_loss(labels, probabilities),
    }.items():
        assert_allclose(actual[key], expected, err_msg=key)
    row = actual["per_class"]["b"]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels == 1, predicted == 1, average=None
    )
    assert_allclose([row["npv"], row["precision"]], precision)
    assert_allclose([row["specificity"], row["sensitivity"], row["f1"]], [*recall, f1[1]])
    assert_allclose(
        row["pr_auc"], metrics.average_precision_score(labels == 1, probabilities[:, 1])
    )


@pytest.mark.parametrize(
    ("name", "task", "class_count"),
    [
        ("pathmnist", "multi-class", 9),
        ("pneumoniamnist", "binary", 2),
        ("retinamnist", "ordinal", 5),
        ("chestmnist", "multi-label", 14),
    ],
)
def test_accuracy_and_auc_match_medmnist(name, task, class_count, tmp_path):
    medmnist = pytest.importorskip("medmnist")
    labels, probabilities = make_predictions(class_count)
    if task == "multi-label":
        labels = (
            np.eye(class_count, dtype=int)[labels] | np.eye(class_count, dtype=int)[labels[::-1]]
        )
    np.savez(name, test_labels=labels.reshape(len(probabilities), -1))
    expected = medmnist.Evaluator(name, "test", root=str(tmp_path)).evaluate(probabilities)
    actual = compute_metrics(labels, probabilities, list(map(str, range(class_count))), task)
    assert_allclose([actual["auc"], actual["accuracy"]], expected)


def test_macro_average_excludes_absent_class():
    labels, probabilities = make_predictions(3)
    actual = compute_metrics(labels[labels < 2], probabilities[labels < 2], "abc", "multi-class")
    rows = actual["per_class"]
    assert np.isnan(rows["c"]["sensitivity"])
    assert actual["balanced_accuracy"] == (rows["a"]["sensitivity"] + rows["b"]["sensitivity"]) / 2


def test_ece_assigns_confidence_1_to_last_bin():
    confidence, correct = np.array([1, 0.96, 0.5, 0.5]), np.array([False, True, True, False])
    assert compute_ece(confidence, correct) == pytest.approx(0.5 * (0.98 - 0.5))


def test_multi_label_metrics_exclude_missing_labels():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(MISSING_LABEL, 2, (200, 3)), rng.random((200, 3))
    labels[:, 2] = MISSING_LABEL
    actual = compute_metrics(labels, probabilities, "abc", "multi-label")
    is_labeled = labels != MISSING_LABEL
    known_labels, known_probabilities = labels[is_labeled], probabilities[is_labeled]
    aurocs = [
        metrics.roc_auc_score(labels[mask, index], probabilities[mask, index])
        for index, mask in enumerate(is_labeled.T[:2])
    ]
    for key, expected in {
        "accuracy": metrics.accuracy_score(known_labels, known_probabilities > 0.5),
        "brier": metrics.brier_score_loss(known_labels, known_probabilities),
        "nll": metrics.log_loss(known_labels, known_probabilities),
        "auc": np.mean(aurocs),
    }.items():
        assert_allclose(actual[key], expected, err_msg=key)
    specificity = np.mean(probabilities[labels[:, 0] == 0, 0] <= 0.5)
    assert actual["per_class"]["a"]["specificity"] == pytest.approx(specificity)
    assert actual["per_class"]["c"]["support"] == 0


def test_binary_task_has_one_auc_despite_rounding():
    probabilities = special.softmax(np.float32([[0, 20], [0, 30], [0, 25], [0, -1]]), axis=1)
    actual = compute_metrics(np.array([0, 1, 1, 0]), probabilities, "ab", "binary")
    assert actual["auc"] == actual["per_class"]["a"]["auc"] == actual["per_class"]["b"]["auc"]


def test_multi_label_decisions_replace_the_default_threshold():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(2, size=(60, 3)), rng.random((60, 3))
    findings = probabilities > [0.2, 0.5, 0.9]
    actual = compute_metrics(labels, probabilities, "abc", "multi-label", findings=findings)
    assert_allclose(actual["accuracy"], (findings == labels).mean())
    assert_allclose(actual["macro_f1"], metrics.f1_score(labels, findings, average="macro"))
