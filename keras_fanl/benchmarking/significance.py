"""Confidence intervals and significance tests over seeds."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from keras_fanl.benchmarking.variants import TWO_TAILED

type ScoresBySeed = Mapping[int, float]


class MeanEstimate(NamedTuple):
    """A mean over seeds, the sample standard deviation, and the mean's 95% t interval.

    `low` and `high` are NaN if the seeds are too few to estimate an interval.
    """

    mean: float
    std: float
    low: float
    high: float


class PairedDifference(NamedTuple):
    """A mean difference over common seeds, its 95% t interval and its two-tailed p-value."""

    mean: float
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


class Difference(NamedTuple):
    """A variant's mean minus the reference's mean. Values that cannot be estimated are NaN.

    Attributes:
        mean: The difference.
        low: The lower bound of Dunnett's simultaneous 95% interval.
        high: The upper bound of that interval.
        paper_p: The p-value of the paper's unpaired t-test.
        corrected_p: The p-value of Dunnett's test.
        paired_p: The p-value of a two-tailed t-test that pairs the runs by seed.
    """

    mean: float
    low: float = np.nan
    high: float = np.nan
    paper_p: float = np.nan
    corrected_p: float = np.nan
    paired_p: float = np.nan


def estimate_mean(
    values: Sequence[float], bounds: tuple[float, float] = (-np.inf, np.inf)
) -> MeanEstimate:
    """Estimate the mean of `values`, with an interval restricted to the score's `bounds`."""
    mean, count = float(np.mean(values)), len(values)
    if count < 2:
        return MeanEstimate(mean, np.nan, np.nan, np.nan)
    std = float(np.std(values, ddof=1)) if np.ptp(values) else 0.0
    margin = stats.t.ppf(0.975, count - 1) * std / count**0.5
    return MeanEstimate(mean, std, *_clip_interval(mean - margin, mean + margin, bounds))


def compute_paired_difference(scores: ScoresBySeed, reference: ScoresBySeed) -> PairedDifference:
    """Compare two variants' scores, in percent, on the seeds that both have."""
    differences = [scores[seed] - reference[seed] for seed in scores if seed in reference]
    if not differences:
        return PairedDifference(np.nan)
    # Equal differences can differ by a rounding error, which would give a p-value of 0.
    mean, _, low, high = estimate_mean(np.round(differences, 9).tolist(), (-100, 100))
    if np.isnan(low):
        return PairedDifference(mean)
    return PairedDifference(mean, low, high, stats.ttest_1samp(differences, 0).pvalue)


def compute_differences(
    scores: Mapping[str, ScoresBySeed], reference: str
) -> dict[str, Difference]:
    """Compare each variant with the variant `reference`.

    Args:
        scores: Each variant's scores by seed, in percent.
        reference: A key of `scores`.

    Returns:
        A `Difference` for every other variant. The tests require two seeds of both variants and a
        non-zero variance.
    """
    samples = {name: list(by_seed.values()) for name, by_seed in scores.items()}
    control = samples.pop(reference)
    differences = {
        name: Difference(float(np.mean(values) - np.mean(control)))
        for name, values in samples.items()
    }
    testable = {name: values for name, values in samples.items() if len(values) > 1}
    if len(control) < 2 or not testable or not any(map(np.ptp, [control, *testable.values()])):
        return differences
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if one sample has no variance.
        dunnett = stats.dunnett(*testable.values(), control=control, rng=np.random.default_rng(0))
        intervals = dunnett.confidence_interval()
        for index, (name, values) in enumerate(testable.items()):
            alternative = "two-sided" if name in TWO_TAILED else "greater"
            differences[name] = Difference(
                differences[name].mean,
                *_clip_interval(intervals.low[index], intervals.high[index], (-100, 100)),
                paper_p=stats.ttest_ind(control, values, alternative=alternative).pvalue,
                corrected_p=dunnett.pvalue[index],
                paired_p=compute_paired_difference(scores[name], scores[reference]).p,
            )
    return differences


def _clip_interval(low: float, high: float, bounds: tuple[float, float]) -> tuple[float, float]:
    """Intersect an interval with `bounds`. Return NaN if it has no width or excludes nothing."""
    if not low < high or (low <= bounds[0] and high >= bounds[1]):
        return np.nan, np.nan
    return max(low, bounds[0]), min(high, bounds[1])
