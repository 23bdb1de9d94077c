"""Selective classification metrics. A higher score predicts an error.

`scores` and the boolean `is_error` have shape (N,).
"""

from collections.abc import Mapping

import numpy as np

from keras_fanl.metrics.classification import compute_auroc, divide_or_nan
from keras_fanl_runtime.tasks import find_errors

COVERAGES = {"accuracy_at_80": 80, "accuracy_at_50": 50}  # In percent


def rank_scores(scores: np.ndarray) -> np.ndarray:
    """Return each score's index among the sorted distinct scores. NaN has the highest rank."""
    return np.unique(scores, return_inverse=True)[1]


def compute_error_auroc(scores: np.ndarray, is_error: np.ndarray) -> float:
    """Compute the AUROC for error detection, or NaN unless both outcomes occur."""
    return compute_auroc(is_error, rank_scores(scores))


def compute_coverage_curve(scores: np.ndarray, is_error: np.ndarray) -> np.ndarray:
    """Return the accuracy on the 1, 2, ..., N samples with the lowest scores.

    Errors are averaged over tied scores, so the result is independent of the sample order.
    """
    _, tie_indices, tie_sizes = np.unique(scores, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie_indices, is_error) / tie_sizes, tie_sizes)
    return 1 - np.cumsum(errors) / np.arange(1, len(scores) + 1)


def compute_selective_metrics(scores: np.ndarray, is_error: np.ndarray) -> dict[str, float]:
    """Compute the error `auroc` and the results of `compute_coverage_metrics`."""
    return {
        "auroc": compute_error_auroc(scores, is_error),
        **compute_coverage_metrics(scores, is_error),
    }


def compute_coverage_metrics(scores: np.ndarray, is_error: np.ndarray) -> dict[str, float]:
    """Compute the area under the risk–coverage curve, and the accuracy at fixed coverages."""
    accuracy = compute_coverage_curve(scores, is_error)
    result = {"aurc": float(1 - accuracy.mean()), "accuracy": float((~is_error).mean())}
    for key, percent in COVERAGES.items():
        accepted_count = max(len(scores) * percent // 100, 1)
        result[key] = float(accuracy[accepted_count - 1])
    return result


def compute_referral_metrics(
    outputs: Mapping[str, np.ndarray], labels: np.ndarray, mask: np.ndarray | slice = slice(None)
) -> dict[str, float]:
    """Summarize the referrals and prediction sets of the samples in `mask`.

    Args:
        outputs: The result of `Run.predict` for N images.
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
        mask: Selects the samples. Defaults to all.

    Returns:
        The counts `images`, `referred` and `missed` (misclassified and not referred), and
        `accepted_accuracy`. Unless the task is multi-label, also `set_coverage` and the mean
        `set_size`.
    """
    is_accepted, is_error = ~outputs["refer"][mask], find_errors(outputs, labels)[mask]
    count, missed_count = len(is_error), int(np.sum(is_accepted & is_error))
    result = {
        "images": count,
        "referred": count - int(is_accepted.sum()),
        "missed": missed_count,
        "accepted_accuracy": 1 - divide_or_nan(missed_count, is_accepted.sum()),
    }
    if "prediction_set" in outputs:
        sets = outputs["prediction_set"][mask]
        result["set_coverage"] = divide_or_nan(sets[np.arange(count), labels[mask]].sum(), count)
        result["set_size"] = divide_or_nan(sets.sum(), count)
    return result
