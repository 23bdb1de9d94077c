import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from keras_fanl.metrics.selective import (
    compute_coverage_curve,
    compute_error_auroc,
    compute_selective_metrics,
)


def make_tied_scores(seed):
    rng = np.random.default_rng(seed)
    is_error = rng.permutation(100) < 20
    return rng.integers(4, size=100) + is_error, is_error


@given(st.integers(0, 1000))
def test_error_auroc_equals_normalized_mann_whitney_statistic(seed):
    scores, is_error = make_tied_scores(seed)
    expected = stats.mannwhitneyu(scores[is_error], scores[~is_error]).statistic / (20 * 80)
    assert compute_error_auroc(scores, is_error) == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_coverage_curve_averages_errors_over_ties(seed):
    scores, is_error = make_tied_scores(seed)
    curve = compute_coverage_curve(scores, is_error)
    assert_allclose(curve, compute_coverage_curve(scores[::-1], is_error[::-1]))
    assert curve[(scores <= 2).sum() - 1] == pytest.approx(1 - is_error[scores <= 2].mean())


def test_selective_metrics_match_worked_example():
    actual = compute_selective_metrics(np.arange(4), np.array([False, False, True, False]))
    assert actual["aurc"] == pytest.approx((0 + 0 + 1 / 3 + 1 / 4) / 4)
    assert actual["accuracy_at_50"] == 1


def test_nan_score_ranks_as_most_uncertain():
    scores, is_error = np.array([np.nan, 0.2, 0.1]), np.array([True, False, False])
    actual = compute_selective_metrics(scores, is_error)
    assert actual["auroc"] == actual["accuracy_at_80"] == 1
