import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_fanl_runtime.bounds import compute_upper_bound

GROUPS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 50)), min_size=1, max_size=30)


@given(st.integers(1, 500), st.floats(0, 1), st.sampled_from([1, 40]))
def test_bound_equals_clopper_pearson_for_perfectly_correlated_groups(count, fraction, size):
    event_count = round(fraction * count)
    expected = stats.binomtest(event_count, count, alternative="less").proportion_ci().high
    events, trials = size * (np.arange(count) < event_count), np.full(count, size)
    assert compute_upper_bound(events, trials) == pytest.approx(expected)


@pytest.mark.parametrize("group_count", [1, 5, 30])
@pytest.mark.parametrize("risk", [0.05, 0.005])
def test_bound_is_quantile_of_bayesian_bootstrap(group_count, risk):
    rng = np.random.default_rng(group_count)
    trials = rng.integers(10, 40, group_count)
    events = rng.binomial(trials, 0.2)
    bound = compute_upper_bound(events, trials, risk, unobserved_size=40)
    weights = rng.dirichlet(np.ones(group_count + 1), 100_000)
    rates = (weights @ np.append(events, 40)) / (weights @ np.append(trials, 40))
    assert np.mean(rates > bound) == pytest.approx(risk, rel=0.15)


@given(GROUPS)
def test_bound_is_between_observed_rate_and_1(groups):
    fractions, trials = np.array(groups).T
    events = fractions * trials
    assert events.sum() / max(trials.sum(), 1) <= compute_upper_bound(events, trials) <= 1


def test_bound_is_tighter_for_uncorrelated_trials():
    trials = np.full(200, 10)
    correlated = compute_upper_bound(10 * (np.arange(200) < 40), trials)
    uncorrelated = compute_upper_bound(np.tile([0, 1, 2, 3, 4], 40), trials)
    assert uncorrelated - 0.2 < (correlated - 0.2) / 2
