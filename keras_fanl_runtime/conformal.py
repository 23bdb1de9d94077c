"""The threshold of split-conformal prediction sets."""

import numpy as np

from keras_fanl_runtime.bounds import compute_weighted_size, index_groups


def compute_conformal_threshold(
    scores: np.ndarray, coverage: float, groups: np.ndarray | None = None
) -> float:
    """Compute the split-conformal threshold that a new score reaches with probability `coverage`.

    One unobserved patient is assumed to score below every threshold. The result is the lower of
    two quantiles: one weights patients equally, and the other weights images equally.

    Args:
        scores: The true class's probability for each held-out image, of shape (N,).
        coverage: The required marginal coverage.
        groups: Each image's patient, of shape (N,). `None` means independent images.

    Returns:
        The threshold, which is 0 if there are too few patients for `coverage`.
    """
    groups = index_groups(groups, len(scores))
    scores = np.nan_to_num(scores, nan=1)  # A class with a NaN probability is always in the set.
    sizes, order = np.bincount(groups), np.argsort(scores)

    def find_quantile(weights: np.ndarray, unobserved_weight: float) -> float:
        budget = (1 - coverage) * (weights.sum() + unobserved_weight) - unobserved_weight + 1e-9
        if budget < 0:
            return 0.0
        return float(scores[order[np.searchsorted(np.cumsum(weights[order]), budget, "right")]])

    return min(
        find_quantile(1 / sizes[groups], 1),
        find_quantile(np.ones(len(scores)), compute_weighted_size(sizes)),
    )
