"""Classification metrics. A metric that is undefined for the given labels is NaN."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics

from keras_fanl_runtime.tasks import MISSING_LABEL, Task

BIN_COUNT = 15
MIN_PROBABILITY = 1e-12  # Bounds the log loss of one sample.


class BinaryProblem(NamedTuple):
    """One class against the rest. Each array has shape (N,), and all but `scores` are boolean."""

    actual: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    is_labeled: np.ndarray


def compute_metrics(
    labels: np.ndarray,
    probabilities: np.ndarray,
    class_names: Sequence[str],
    task: str,
    logits: np.ndarray | None = None,
    findings: np.ndarray | None = None,
) -> dict[str, Any]:
    """Compute overall and per-class metrics. Accuracy and AUC equal `medmnist.Evaluator`'s.

    Args:
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
            Entries equal to `MISSING_LABEL` are excluded.
        probabilities: Shape (N, classes).
        class_names: One name for each class.
        task: A `Task` or its name.
        logits: Shape (N, classes). If given, they determine the predicted class.
        findings: The boolean multi-label decisions, (N, classes). Defaults to probabilities
            above 0.5, which is MedMNIST's rule.

    Returns:
        The content of one split in `metrics.json`. Macro averages exclude the classes that have
        no positive sample.
    """
    task, class_indices = Task(task), np.arange(len(class_names))
    problems = iter_binary_problems(labels, probabilities, logits, findings)
    per_class = [_compute_binary_metrics(problem) for problem in problems]
    recall_keys = ("sensitivity", "specificity") if task.is_multi_label else ("sensitivity",)
    result: dict[str, Any] = {
        "images": len(labels),
        **compute_probability_metrics(labels, probabilities, logits, findings),
        "auc": _average_classes(per_class, "auc"),
        "balanced_accuracy": _average_classes(per_class, *recall_keys),
        "macro_f1": _average_classes(per_class, "f1"),
        "per_class": dict(zip(class_names, per_class, strict=True)),
    }
    if not task.is_multi_label:
        predicted = flatten_predictions(labels, probabilities, logits)[2]
        result["confusion_matrix"] = metrics.confusion_matrix(
            labels, predicted, labels=class_indices
        )
    if task is Task.ORDINAL:
        result["weighted_kappa"] = metrics.cohen_kappa_score(
            labels, predicted, labels=class_indices, weights="quadratic"
        )
    return result


def compute_probability_metrics(
    labels: np.ndarray,
    probabilities: np.ndarray,
    logits: np.ndarray | None = None,
    findings: np.ndarray | None = None,
) -> dict[str, float]:
    """Compute `accuracy`, `ece`, `brier` and `nll`. The arguments are `compute_metrics`'s."""
    labels, probabilities, predicted = flatten_predictions(labels, probabilities, logits, findings)
    if not len(labels):
        return dict.fromkeys(("accuracy", "ece", "brier", "nll"), np.nan)
    is_correct, class_indices = predicted == labels, np.arange(probabilities.shape[1])
    confidence = probabilities[np.arange(len(labels)), predicted]
    # scikit-learn checks the row sums to float64 precision.
    normalized = np.maximum(probabilities, MIN_PROBABILITY)
    normalized /= normalized.sum(axis=1, keepdims=True)
    return {
        "accuracy": float(is_correct.mean()),
        "ece": compute_ece(confidence, is_correct),
        "brier": metrics.brier_score_loss(labels, normalized, labels=class_indices),
        "nll": metrics.log_loss(labels, normalized, labels=class_indices),
    }


def compute_ece(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Compute the expected calibration error from two arrays of shape (N,)."""
    bins = compute_reliability_bins(confidence, is_correct)
    return float(np.average(np.abs(bins["confidence"] - bins["accuracy"]), weights=bins["count"]))


def compute_reliability_bins(
    confidence: np.ndarray, is_correct: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the `count`, mean `confidence` and `accuracy` of each non-empty confidence bin."""
    bin_indices = assign_confidence_bins(confidence)
    counts = np.bincount(bin_indices)
    is_used = counts > 0
    return {
        "count": counts[is_used],
        "confidence": np.bincount(bin_indices, confidence)[is_used] / counts[is_used],
        "accuracy": np.bincount(bin_indices, is_correct)[is_used] / counts[is_used],
    }


def assign_confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return each value's index among `BIN_COUNT` equal-width bins of the form (low, high]."""
    indices = np.ceil(confidence.astype(float) * BIN_COUNT).astype(int) - 1
    return np.clip(indices, 0, BIN_COUNT - 1)


def iter_binary_problems(
    labels: np.ndarray,
    probabilities: np.ndarray,
    logits: np.ndarray | None = None,
    findings: np.ndarray | None = None,
) -> Iterator[BinaryProblem]:
    """Yield each class's one-vs-rest problem. The arguments are `compute_metrics`'s."""
    if labels.ndim == 2:
        findings = probabilities > 0.5 if findings is None else findings
        for column, predicted, scores in zip(labels.T, findings.T, probabilities.T, strict=True):
            yield BinaryProblem(column == 1, predicted, scores, column != MISSING_LABEL)
        return
    predicted = (probabilities if logits is None else logits).argmax(axis=1)
    class_scores = list(probabilities.T)
    if len(class_scores) == 2:  # One ranking gives one AUC, even if float32 rounding ties differ.
        class_scores[0] = -class_scores[1]
    for index, scores in enumerate(class_scores):
        yield BinaryProblem(labels == index, predicted == index, scores, np.ones(len(labels), bool))


def flatten_multi_label(
    labels: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert each labelled multi-label entry to a binary sample. Other inputs are unchanged."""
    if labels.ndim == 1:
        return labels, probabilities
    is_labeled = labels != MISSING_LABEL
    positive = probabilities[is_labeled]
    return labels[is_labeled].astype(int), np.stack([1 - positive, positive], axis=1)


def flatten_predictions(
    labels: np.ndarray,
    probabilities: np.ndarray,
    logits: np.ndarray | None = None,
    findings: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `flatten_multi_label`'s labels and float64 probabilities, and the predictions."""
    flat_labels, flat_probabilities = flatten_multi_label(labels, probabilities.astype(float))
    if findings is not None:
        return flat_labels, flat_probabilities, findings[labels != MISSING_LABEL].astype(int)
    scores = flat_probabilities if logits is None or labels.ndim > 1 else logits
    return flat_labels, flat_probabilities, scores.argmax(axis=1)


def compute_auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Compute the area under the ROC curve, or NaN unless both classes occur."""
    if is_positive.all() or not is_positive.any():
        return np.nan
    return float(metrics.roc_auc_score(is_positive, scores))


def divide_or_nan(numerator: float, denominator: float) -> float:
    """Return the quotient, or NaN if `denominator` is 0."""
    return float(numerator / denominator) if denominator else np.nan


def _compute_binary_metrics(problem: BinaryProblem) -> dict[str, Any]:
    actual, predicted, scores = (array[problem.is_labeled] for array in problem[:3])
    tn = fp = fn = tp = 0
    if len(actual):
        matrix = metrics.confusion_matrix(actual, predicted, labels=[False, True])
        tn, fp, fn, tp = matrix.ravel().tolist()
    return {
        "support": tp + fn,
        "sensitivity": divide_or_nan(tp, tp + fn),
        "specificity": divide_or_nan(tn, tn + fp),
        "precision": divide_or_nan(tp, tp + fp),
        "npv": divide_or_nan(tn, tn + fn),
        "f1": divide_or_nan(2 * tp, 2 * tp + fp + fn),
        "auc": compute_auroc(actual, scores),
        "pr_auc": metrics.average_precision_score(actual, scores) if tp + fn else np.nan,
    }


def _average_classes(per_class: Sequence[dict[str, Any]], *keys: str) -> float:
    values = [row[key] for row in per_class if row["support"] for key in keys]
    return divide_or_nan(np.nansum(values), np.isfinite(values).sum())
