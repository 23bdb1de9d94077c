"""Confidence bounds on a rate whose trials are correlated within groups, such as patients.

Groups are independent draws from one population. Group i has n_i trials and e_i events, with
0 ≤ e_i ≤ n_i, and the rate is E[e] / E[n]. Its upper bound is a quantile of

    (Σ g_i·e_i + g_0·m) / (Σ g_i·n_i + g_0·m),   with independent g ~ Exponential(1).

That is the Bayesian bootstrap over groups, plus one unobserved group of m trials that are all
events. The extra group covers a rare type of group that the sample does not contain. For groups
of equal size this is Gaffke's bound on a bounded mean, and for one binary trial in each group it
is the Clopper–Pearson bound.

SciPy is imported inside the functions, because inference does not need it.
"""

import math

import numpy as np

RISK = 0.05  # The probability that a bound does not hold


def compute_upper_bound(
    events: np.ndarray,
    trials: np.ndarray,
    risk: float = RISK,
    *,
    unobserved_size: float | None = None,
    replication: float = 1,
) -> float:
    """Compute a one-sided upper confidence bound on a rate.

    Args:
        events: Each group's event count, of shape (groups,). It can be fractional.
        trials: Each group's trial count, of shape (groups,).
        risk: One minus the confidence level. At most 0.1.
        unobserved_size: The trial count m of the unobserved group. Defaults to
            `estimate_unobserved_size(trials)`.
        replication: Count each group this many times, to extrapolate to another sample size.

    Returns:
        The bound, which is 1 if there is no trial.
    """
    from scipy import optimize, special

    events, trials = events[trials > 0], trials[trials > 0]
    if events.sum() >= (1 - 1e-6) * trials.sum():
        return 1.0
    size = unobserved_size or estimate_unobserved_size(trials)
    if np.all((trials == size) & ((events == 0) | (events == size))):
        event_count, count = replication * np.count_nonzero(events), replication * len(events)
        return float(special.betaincinv(event_count + 1, count - event_count, 1 - risk))

    counts = np.append(np.full(len(events), replication), 1)
    events, trials = np.append(events, size), np.append(trials, size)
    quantile = special.ndtri(1 - risk)
    return optimize.brentq(
        lambda rate: _compute_tail_z_score(events - rate * trials, counts) - quantile,
        (counts @ events) / (counts @ trials),
        1 - 1e-12,
        xtol=1e-9,
    )


def estimate_unobserved_size(sizes: np.ndarray) -> float:
    """Return the size m of the unobserved group: the largest of `sizes`, with a cap.

    A large m covers rates that increase with the group size. The cap, twice the weighted mean
    size, keeps one extreme group from widening the bounds of a large sample.
    """
    return min(float(sizes.max(initial=1)), 2 * compute_weighted_size(sizes))


def compute_weighted_size(sizes: np.ndarray) -> float:
    """Return the mean group size over trials, Σ n² / Σ n, or 1 if there is no trial."""
    return float(np.square(sizes).sum() / sizes.sum()) if sizes.any() else 1.0


def index_groups(groups: np.ndarray | None, sample_count: int) -> np.ndarray:
    """Return consecutive group indices from 0. Without `groups`, each sample is one group."""
    return np.arange(sample_count) if groups is None else np.unique(groups, return_inverse=True)[1]


def _compute_tail_z_score(coefficients: np.ndarray, counts: np.ndarray) -> float:
    """Approximate Φ⁻¹(P(Σ coefficient·Gamma(count) ≤ 0)) by Barndorff-Nielsen's saddlepoint r*."""
    from scipy import optimize

    scaled = coefficients / coefficients.max()  # The cumulant function's domain is then t < 1.

    def compute_slope(t: float) -> float:
        return counts @ (scaled / (1 - t * scaled))

    if compute_slope(0) >= 0:
        return 0.0
    saddlepoint = optimize.brentq(compute_slope, 0, 1 - 1e-12, xtol=1e-15, rtol=1e-9)
    root = math.sqrt(max(2 * counts @ np.log1p(-saddlepoint * scaled), 0))
    if root < 0.1:  # The correction is 0 / 0 at the mean, far from any quantile in use.
        return root
    curvature = counts @ np.square(scaled / (1 - saddlepoint * scaled))
    return root + math.log(saddlepoint * math.sqrt(curvature) / root) / root
