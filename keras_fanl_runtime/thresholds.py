"""The referral rule, and the selection of a threshold that meets a target.

Each bound holds with 95% confidence for the pooled images of new patients from the source of the
calibration set. See `keras_fanl_runtime.bounds` for the method.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_fanl_runtime.bounds import (
    RISK,
    compute_upper_bound,
    estimate_unobserved_size,
    index_groups,
)
from keras_fanl_runtime.errors import InputError, check_choice
from keras_fanl_runtime.hesitation import MAX_HESITATION
from keras_fanl_runtime.tasks import find_errors

MAX_THRESHOLD = 1.0  # The maximum uncertainty
CANDIDATE_COVERAGES = np.linspace(1, 0.1, 10)  # For an error target
MAX_SAMPLE_SIZE = 10**8  # The limit of the search for a sufficient sample size


@dataclass(frozen=True)
class Target:
    """The requirement that determines the referral threshold.

    Attributes:
        kind: `"refer"` sets the fraction of images to refer. `"error"` sets the maximum error
            rate of accepted images. `"sensitivity"` sets the minimum fraction of one class's
            images that are classified correctly or referred. A multi-label image is an error if
            any finding is wrong, and a `"sensitivity"` target concerns only its own finding.
        value: That fraction, strictly between 0 and 1.
        class_name: The class of a `"sensitivity"` target.

    Raises:
        InputError: If an attribute is invalid.

    Example:
        >>> target = keras_fanl.Target("sensitivity", 0.99, "pneumonia")
    """

    kind: str = "refer"
    value: float = 0.1
    class_name: str | None = None

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("refer", "error", "sensitivity"))
        if not 0 < self.value < 1:
            raise InputError(f"`value` must be between 0 and 1. Received: value={self.value!r}")
        if (self.kind == "sensitivity") != (self.class_name is not None):
            raise InputError(
                "`class_name` must be set if and only if `kind` is 'sensitivity'. "
                f"Received: kind={self.kind!r}, class_name={self.class_name!r}"
            )

    def format_bound(self, bound: float) -> str:
        """Return a clause that states `bound`, rounded in the conservative direction."""
        if self.kind == "refer":
            return f"at most {math.ceil(bound * 1e3) / 1e3:.1%} of images are referred"
        if self.kind == "error":
            return (
                f"at most {math.ceil(bound * 1e4) / 1e4:.2%} of accepted images are misclassified"
            )
        return (
            f"at least {math.floor(bound * 1e4) / 1e4:.2%} of '{self.class_name}' images "
            "are classified correctly or referred"
        )


def should_refer(
    outputs: Mapping[str, Any], threshold: float, max_hesitation: float = MAX_HESITATION
) -> Any:
    """Decide which images are referred. Bounds, predictions and exports all use this rule.

    Args:
        outputs: `uncertainty` and `hesitation`, as arrays or tensors of shape (N,).
        threshold: The maximum uncertainty of an accepted image.
        max_hesitation: The maximum hesitation of an accepted image.

    Returns:
        A boolean array or tensor of shape (N,). An image with a NaN output is referred.
    """
    return ~((outputs["uncertainty"] <= threshold) & (outputs["hesitation"] <= max_hesitation))


def select_threshold(
    target: Target,
    outputs: Mapping[str, np.ndarray],
    labels: np.ndarray,
    class_names: Sequence[str],
    groups: np.ndarray | None = None,
    max_hesitation: float = MAX_HESITATION,
) -> tuple[float, float]:
    """Select the uncertainty threshold that meets `target`.

    Args:
        target: The requirement.
        outputs: The model's `logits`, `uncertainty` and `hesitation` for N held-out images, and
            the `findings` of a multi-label task.
        labels: Class indices of shape (N,), or indicators of shape (N, classes).
        class_names: One name for each class.
        groups: Each image's patient, of shape (N,). `None` means independent images.
        max_hesitation: An image with a higher hesitation is referred at any threshold.

    Returns:
        The threshold, and the 95% confidence bound on the quantity that `target` constrains.

    Raises:
        InputError: If the sample cannot support `target`. The message gives the required size.
    """
    # The lowest threshold at which each image is accepted
    is_ood = should_refer(outputs, MAX_THRESHOLD, max_hesitation)
    scores = np.where(is_ood, np.inf, outputs["uncertainty"])
    is_error = find_errors(outputs, labels)
    unit = "images" if groups is None else "patients"
    groups = index_groups(groups, len(labels))
    if target.kind == "refer":
        return _select_referral_threshold(target.value, scores, groups)
    if target.kind == "error":
        return _select_error_threshold(target.value, scores, is_error, groups, unit)
    check_choice("class_name", target.class_name, class_names)
    class_index = list(class_names).index(str(target.class_name))
    if labels.ndim == 2:
        in_class, is_error = labels[:, class_index] == 1, ~outputs["findings"][:, class_index]
    else:
        in_class = labels == class_index
    return _select_sensitivity_threshold(
        target, scores[in_class], is_error[in_class], groups[in_class], unit
    )


def _select_referral_threshold(
    fraction: float, scores: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    count, required_count = len(scores), math.ceil(1 / fraction)
    if count < required_count:
        raise InputError(
            f"Referring {_format_percent(fraction)} needs at least {required_count:,} images. "
            f"Received: {count:,} images"
        )
    order = np.argsort(scores, kind="stable")
    accepted_count = max(count - int(count * fraction + 1e-9), 1)
    threshold = min(float(scores[order[accepted_count - 1]]), MAX_THRESHOLD)
    # Ties at the threshold are accepted, but a bound that depended on them would not hold.
    is_counted = scores > threshold
    is_counted[order[accepted_count:]] = True
    return threshold, compute_upper_bound(np.bincount(groups, is_counted), np.bincount(groups))


def _select_error_threshold(
    max_rate: float, scores: np.ndarray, is_error: np.ndarray, groups: np.ndarray, unit: str
) -> tuple[float, float]:
    risk = RISK / len(CANDIDATE_COVERAGES)  # Bonferroni correction
    goal, sizes = f"An error rate of {_format_percent(max_rate)}", np.bincount(groups)
    _check_sample_size(sizes, max_rate, risk, goal, unit)
    if np.isinf(scores).all():
        raise InputError(
            f"{goal} needs accepted images, but all {len(scores):,} images are referred at any "
            "threshold: they are unlike the training data, or their outputs are NaN."
        )
    # An unobserved patient can be confidently misclassified, and thus accepted, in every image.
    unobserved_size = estimate_unobserved_size(sizes)
    candidates = []
    for threshold in np.quantile(scores[np.isfinite(scores)], CANDIDATE_COVERAGES, method="lower"):
        is_accepted = scores <= threshold
        counts = np.bincount(groups, is_error & is_accepted), np.bincount(groups, is_accepted)
        bound = compute_upper_bound(*counts, risk, unobserved_size=unobserved_size)
        if bound <= max_rate:
            return float(threshold), bound
        candidates.append(counts)

    required_count = min(
        _estimate_sample_size(*counts, max_rate, risk, unobserved_size) for counts in candidates
    )
    if required_count < MAX_SAMPLE_SIZE:
        raise InputError(
            f"{goal} needs about {required_count:,} {unit} at the observed error rates. "
            f"Received: {len(sizes):,} {unit}"
        )
    lowest_rate = min(errors.sum() / accepted.sum() for errors, accepted in candidates)
    raise InputError(
        f"{goal} is unattainable with any number of {unit}: the observed error rate of accepted "
        f"images is at least {lowest_rate:.2%} at every candidate threshold."
    )


def _select_sensitivity_threshold(
    target: Target, scores: np.ndarray, is_error: np.ndarray, groups: np.ndarray, unit: str
) -> tuple[float, float]:
    groups = index_groups(groups, len(groups))
    sizes, max_rate = np.bincount(groups), 1 - target.value
    goal = f"A sensitivity of {_format_percent(target.value)}"
    _check_sample_size(sizes, max_rate, RISK, goal, f"{unit} of class '{target.class_name}'")
    error_indices = np.flatnonzero(is_error & np.isfinite(scores))
    error_indices = error_indices[np.argsort(scores[error_indices])]

    def compute_miss_bound(miss_count: int) -> float:
        misses = np.bincount(groups[error_indices[:miss_count]], minlength=len(sizes))
        return compute_upper_bound(misses, sizes)

    # The bound increases with the threshold, so this fixed-sequence test needs no correction.
    miss_count = bisect_left(
        range(1, len(error_indices) + 1), True, key=lambda n: compute_miss_bound(n) > max_rate
    )
    threshold = MAX_THRESHOLD
    if miss_count < len(error_indices):  # Below the next error's score, also after rounding
        threshold = float(scores[error_indices[miss_count]]) * (1 - 1e-4) - 1e-30
    return threshold, 1 - compute_miss_bound(miss_count)


def _check_sample_size(
    sizes: np.ndarray, max_rate: float, risk: float, goal: str, unit: str
) -> None:
    """Raise if groups of these `sizes` cannot bound a rate by `max_rate` even with no event."""
    if compute_upper_bound(np.zeros(len(sizes)), sizes, risk) > max_rate:
        trials = sizes if len(sizes) else np.ones(1)
        required_count = _estimate_sample_size(np.zeros(len(trials)), trials, max_rate, risk)
        raise InputError(
            f"{goal} needs at least {required_count:,} {unit}, even if there is no error. "
            f"Received: {len(sizes):,} {unit}"
        )


def _estimate_sample_size(
    events: np.ndarray,
    trials: np.ndarray,
    max_rate: float,
    risk: float,
    unobserved_size: float | None = None,
) -> int:
    """Return the number of groups, distributed like these, whose bound is at most `max_rate`."""

    def is_sufficient(count: int) -> bool:
        bound = compute_upper_bound(
            events, trials, risk, unobserved_size=unobserved_size, replication=count / len(trials)
        )
        return bound <= max_rate

    if not is_sufficient(MAX_SAMPLE_SIZE):
        return MAX_SAMPLE_SIZE
    return bisect_left(range(MAX_SAMPLE_SIZE), True, lo=len(trials), key=is_sufficient)


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
