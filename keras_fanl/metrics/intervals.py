"""95% confidence intervals for metrics on images that are correlated within patients.

Each interval is for the metric's value on the pooled images of the patient population, and is
built on `keras_fanl_runtime.bounds`. `groups` holds each image's patient, or a distinct value for
each independent image. An interval is `[low, high]`, or two NaNs if there are too few patients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from keras_fanl.metrics.classification import (
    MIN_PROBABILITY,
    assign_confidence_bins,
    flatten_predictions,
    iter_binary_problems,
)
from keras_fanl.metrics.selective import COVERAGES, compute_coverage_metrics, rank_scores
from keras_fanl_runtime.bounds import (
    RISK,
    compute_upper_bound,
    estimate_unobserved_size,
    index_groups,
)
from keras_fanl_runtime.tasks import MISSING_LABEL

type Interval = list[float]
MIN_GROUP_COUNT = 2
RESAMPLE_COUNT = 400
MAX_BATCH_ELEMENTS = 2**18  # Of the bootstrap's weight matrix


def compute_metric_intervals(
    labels: np.ndarray,
    probabilities: np.ndarray,
    class_names: Sequence[str],
    logits: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    findings: np.ndarray | None = None,
) -> dict[str, Any]:
    """Compute intervals for the results of `compute_metrics`.

    Args:
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
        probabilities: Shape (N, classes).
        class_names: One name for each class.
        logits: Shape (N, classes). If given, they determine the predicted class.
        groups: Each image's patient, of shape (N,). `None` means independent images.
        findings: The multi-label decisions, as in `compute_metrics`.

    Returns:
        Intervals for `accuracy`, `ece`, `brier`, `nll`, `auc` and `balanced_accuracy`, and under
        `per_class` for each class's `sensitivity`, `specificity`, `precision`, `npv` and `auc`.
        A macro average has no interval unless every class has enough patients.
    """
    groups, is_multi_label = index_groups(groups, len(labels)), labels.ndim == 2
    per_class, recalls, placements = {}, [], []
    problems = iter_binary_problems(labels, probabilities, logits, findings)
    for name, (actual, predicted, scores, is_labeled) in zip(class_names, problems, strict=True):
        is_correct = actual == predicted
        rates = {
            "sensitivity": _Rate.from_samples(is_correct, groups, is_labeled & actual),
            "specificity": _Rate.from_samples(is_correct, groups, is_labeled & ~actual),
            "precision": _Rate.from_samples(is_correct, groups, is_labeled & predicted),
            "npv": _Rate.from_samples(is_correct, groups, is_labeled & ~predicted),
        }
        pair = _compute_placements(scores, is_labeled & actual, is_labeled & ~actual, groups)
        per_class[name] = {key: _combine_rates([rate]) for key, rate in rates.items()}
        per_class[name]["auc"] = _combine_rates(pair, error_scale=2)
        placements += pair
        recalls.append(rates["sensitivity"])
        if is_multi_label:
            recalls.append(rates["specificity"])

    is_binary = len(class_names) == 2 and not is_multi_label
    entry_groups = groups[np.nonzero(labels != MISSING_LABEL)[0]]
    return {
        **_compute_probability_intervals(
            *flatten_predictions(labels, probabilities, logits, findings), entry_groups
        ),
        "auc": per_class[class_names[1]]["auc"]
        if is_binary
        else _combine_rates(placements, error_scale=2),
        "balanced_accuracy": _combine_rates(recalls),
        "per_class": per_class,
    }


def compute_selective_intervals(
    scores: np.ndarray, is_error: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, Interval]:
    """Compute intervals for the results of `compute_selective_metrics`, with the same keys."""
    groups = index_groups(groups, len(scores))
    placements = _compute_placements(scores, is_error, ~is_error, groups)
    return {
        "auroc": _combine_rates(placements, error_scale=2),
        "accuracy": compute_mean_interval(~is_error, groups),
        **_bootstrap_coverage_metrics(scores, is_error, groups),
    }


def compute_mean_interval(values: np.ndarray, groups: np.ndarray, maximum: float = 1) -> Interval:
    """Compute the interval for the mean of `values`, of shape (N,), which are in [0, `maximum`]."""
    groups = index_groups(groups, len(values))
    rate = _Rate.from_samples(np.clip(values / maximum, 0, 1), groups, np.ones(len(values), bool))
    return [maximum * limit for limit in _combine_rates([rate])]


@dataclass
class _Rate:
    """A pooled rate, as each group's event and trial counts."""

    events: np.ndarray
    trials: np.ndarray

    @classmethod
    def from_samples(cls, values: np.ndarray, groups: np.ndarray, mask: np.ndarray) -> _Rate:
        return cls(np.bincount(groups, values * mask), np.bincount(groups, mask))

    @property
    def estimate(self) -> float:
        return self.events.sum() / self.trials.sum()

    @cached_property
    def limits(self) -> tuple[float, float]:
        low = 1 - compute_upper_bound(self.trials - self.events, self.trials, RISK / 2)
        return low, compute_upper_bound(self.events, self.trials, RISK / 2)

    def compute_influence(self, extreme: int) -> np.ndarray:
        """Return a unit vector whose dot products are the correlations with other rates."""
        observed = self.events - self.estimate * self.trials
        # An unobserved group at `extreme` affects two rates as far as they have groups in common.
        unobserved = self.trials / np.linalg.norm(self.trials)
        unobserved *= estimate_unobserved_size(self.trials) * (extreme - self.estimate)
        influence = np.concatenate([observed, unobserved])
        return influence / (np.linalg.norm(influence) or 1)


def _combine_rates(rates: Sequence[_Rate], error_scale: int = 1) -> Interval:
    """Return the interval for the mean of correlated rates, by variance recovery (MOVER)."""
    if any(np.count_nonzero(rate.trials) < MIN_GROUP_COUNT for rate in rates):
        return [np.nan, np.nan]
    margins = []
    for extreme in 0, 1:
        error = sum(
            abs(rate.limits[extreme] - rate.estimate) * rate.compute_influence(extreme)
            for rate in rates
        )
        margins.append(error_scale * np.linalg.norm(error) / len(rates))
    estimate = np.mean([rate.estimate for rate in rates])
    return np.clip([estimate - margins[0], estimate + margins[1]], 0, 1).tolist()


def _compute_placements(
    scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray, groups: np.ndarray
) -> list[_Rate]:
    """Return DeLong's two components of an AUC. Each equals the AUC, and their errors add."""
    ranks, rates = rank_scores(scores), []
    for mask, other_mask, sign in (is_positive, is_negative, 1), (is_negative, is_positive, -1):
        other_ranks = np.sort(sign * ranks[other_mask])
        below, not_above = (
            np.searchsorted(other_ranks, sign * ranks, s) for s in ("left", "right")
        )
        fractions = (below + not_above) / max(2 * len(other_ranks), 1)
        rates.append(_Rate.from_samples(fractions, groups, mask))
    return rates


def _compute_probability_intervals(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, groups: np.ndarray
) -> dict[str, Interval]:
    rows, is_correct = np.arange(len(labels)), predicted == labels
    likelihoods = probabilities[rows, labels]
    half_squared_errors = (np.square(probabilities).sum(axis=1) + 1) / 2 - likelihoods
    max_brier = 1 if probabilities.shape[1] == 2 else 2  # scikit-learn halves a binary score.
    log_losses = -np.log(np.maximum(likelihoods, MIN_PROBABILITY))
    return {
        "accuracy": compute_mean_interval(is_correct, groups),
        "ece": _compute_ece_interval(probabilities[rows, predicted], is_correct, groups),
        "brier": compute_mean_interval(max_brier * half_squared_errors, groups, max_brier),
        "nll": compute_mean_interval(log_losses, groups, -float(np.log(MIN_PROBABILITY))),
    }


def _compute_ece_interval(
    confidence: np.ndarray, is_correct: np.ndarray, groups: np.ndarray
) -> Interval:
    """Bound the ECE as a mean of signed residuals, and subtract its bias from the lower limit."""
    if not len(confidence):
        return [np.nan, np.nan]
    bin_indices, residuals = assign_confidence_bins(confidence), is_correct - confidence
    signs = np.where(np.bincount(bin_indices, residuals) < 0, -1, 1)[bin_indices]
    low, high = compute_mean_interval(1 + signs * residuals, groups, maximum=2)
    # The bias of each bin's absolute value is less than its standard error.
    sums = sparse.coo_array((residuals, (groups, bin_indices))).toarray()
    deviations = sums - np.outer(np.bincount(groups), sums.sum(axis=0) / len(groups))
    max_bias = np.linalg.norm(deviations, axis=0).sum() / len(groups)
    return np.clip([low - 1 - max_bias, high - 1], 0, 1).tolist()


def _bootstrap_coverage_metrics(
    scores: np.ndarray, is_error: np.ndarray, groups: np.ndarray
) -> dict[str, Interval]:
    """Run the Bayesian bootstrap with an unobserved patient that has the lowest score."""
    sizes, rng = np.bincount(groups), np.random.default_rng(0)
    if len(sizes) < MIN_GROUP_COUNT:
        return {key: [np.nan, np.nan] for key in ("aurc", *COVERAGES)}
    order = np.lexsort([rng.random(len(scores)), rank_scores(scores)])
    columns = np.append(len(sizes), groups[order])
    scale = np.append(np.ones(len(sizes)), estimate_unobserved_size(sizes))
    # Row 0 is the case in which the unobserved patient is correct, and row 1 the opposite.
    errors = np.stack([np.append(value, is_error[order]) for value in (0.0, 1.0)])[:, None]
    batch_size, batches = np.clip(MAX_BATCH_ELEMENTS // len(scores), 1, RESAMPLE_COUNT), []
    for _ in range(0, RESAMPLE_COUNT, batch_size):
        weights = (scale * rng.standard_exponential((batch_size, len(scale))))[:, columns]
        batches.append(_compute_weighted_metrics(weights / weights.sum(axis=1)[:, None], errors))

    intervals, estimates = {}, compute_coverage_metrics(scores, is_error)
    for key in batches[0]:
        values = np.concatenate([batch[key] for batch in batches], axis=1)
        low, high = np.quantile(values, [RISK / 2, 1 - RISK / 2], axis=1, method="weibull")
        limits = [min(*low, estimates[key]), max(*high, estimates[key])]
        intervals[key] = np.clip(limits, 0, 1).tolist()
    return intervals


def _compute_weighted_metrics(weights: np.ndarray, errors: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the AURC and selective accuracy along the last axis, which is sorted by score."""
    coverage = np.cumsum(weights, axis=-1)
    risks = np.cumsum(weights * errors, axis=-1) / coverage
    result = {"aurc": np.vecdot(weights, risks)}
    for key, percent in COVERAGES.items():
        accepted_weights = np.clip(percent / 100 - coverage + weights, 0, weights)
        result[key] = 1 - np.vecdot(accepted_weights, errors) / (percent / 100)
    return result
