from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from keras_fanl.metrics.classification import compute_metrics
from keras_fanl.metrics.intervals import (
    compute_mean_interval,
    compute_metric_intervals,
    compute_selective_intervals,
)
from keras_fanl.metrics.selective import compute_selective_metrics
from keras_fanl_runtime.tasks import MISSING_LABEL
from tests.simulation import MIN_COVERAGE, SITES, Site

TRIAL_COUNT = 100


def merge_results(overall, selective):
    """Return one flat dict, in which the per-class entries are those of the last class."""
    last_class = list(overall["per_class"].values())[-1]
    return (
        {key: value for key, value in overall.items() if key != "per_class"}
        | {f"class {key}": value for key, value in last_class.items()}
        | selective
    )


def compute_all_metrics(site, sample):
    outputs, labels, _, is_error = sample
    return merge_results(
        compute_metrics(labels, outputs["probabilities"], site.class_names, "multi-class"),
        compute_selective_metrics(outputs["uncertainty"], is_error),
    )


def compute_all_intervals(site, sample):
    outputs, labels, groups, is_error = sample
    return merge_results(
        compute_metric_intervals(labels, outputs["probabilities"], site.class_names, groups=groups),
        compute_selective_intervals(outputs["uncertainty"], is_error, groups),
    )


@pytest.mark.parametrize("patient_count", [5, 20, 200])
@pytest.mark.parametrize("site_name", SITES)
def test_intervals_cover_population_values(site_name, patient_count, monkeypatch):
    monkeypatch.setattr("keras_fanl.metrics.intervals.RESAMPLE_COUNT", 79)
    site, failure_counts = SITES[site_name], Counter()
    expected = compute_all_metrics(site, site.get_population())
    for seed in range(TRIAL_COUNT):
        intervals = compute_all_intervals(site, site.draw_sample(patient_count, seed))
        assert np.isfinite(intervals["accuracy"]).all()
        for key, (low, high) in intervals.items():
            failure_counts[key] += bool(expected[key] < low or high < expected[key])
    assert 1 - max(failure_counts.values()) / TRIAL_COUNT >= MIN_COVERAGE, failure_counts


def test_multi_label_intervals_cover_with_correlated_labels():
    rng, failure_counts = np.random.default_rng(0), Counter()
    expected = {"accuracy": stats.norm.cdf(1), "auc": stats.norm.cdf(2**0.5)}
    expected["balanced_accuracy"] = expected["accuracy"]
    for _ in range(TRIAL_COUNT):
        labels = (rng.random((200, 1)) < 0.2).repeat(4, axis=1).astype(int)
        probabilities = stats.norm.cdf(2 * labels - 1 + rng.normal(size=(200, 1)))
        labels[rng.random(labels.shape) < 0.1] = MISSING_LABEL
        intervals = compute_metric_intervals(labels, probabilities, "abcd")
        for key, value in expected.items():
            failure_counts[key] += not intervals[key][0] <= value <= intervals[key][1]
    assert 1 - max(failure_counts.values()) / TRIAL_COUNT >= MIN_COVERAGE, failure_counts


@pytest.mark.parametrize("prevalences", [(0.7, 0.3), (0.2,) * 5])
def test_intervals_are_tight_for_large_independent_samples(prevalences):
    site = Site(prevalences, mean_size=1, margin=1.5)
    estimates = [compute_all_metrics(site, site.draw_sample(2000, seed)) for seed in range(40)]
    intervals = compute_all_intervals(site, site.draw_sample(2000, 0))
    for key in "accuracy", "balanced_accuracy", "auc", "brier", "class sensitivity", "auroc":
        normal_width = 2 * 1.96 * np.std([estimate[key] for estimate in estimates], ddof=1)
        assert 0.7 < np.ptp(intervals[key]) / normal_width < 1.5, key


@pytest.mark.parametrize("patient_count", [2, 5, 50])
def test_intervals_contain_estimates_and_are_not_degenerate(patient_count):
    site = SITES["rare_class"]
    for seed in range(4):
        sample = site.draw_sample(patient_count, seed)
        estimates = compute_all_metrics(site, sample)
        for key, (low, high) in compute_all_intervals(site, sample).items():
            assert np.isnan(low) or 0 <= low <= estimates[key] + 1e-9, key
            assert np.isnan(low) or (estimates[key] <= high + 1e-9 and low < high), key


def test_mean_interval_equals_clopper_pearson_for_independent_images():
    actual = compute_mean_interval(np.arange(2000) < 1600, np.arange(2000))
    assert_allclose(actual, stats.binomtest(1600, 2000).proportion_ci())


def test_repeated_images_do_not_narrow_interval():
    patients = np.arange(50).repeat(20)
    expected = compute_mean_interval(np.arange(50) < 40, np.arange(50))
    assert_allclose(compute_mean_interval(patients < 40, patients), expected)


def test_sample_without_errors_has_nondegenerate_intervals():
    labels = np.arange(27) % 3
    intervals = compute_metric_intervals(labels, np.eye(3)[labels], "abc")
    assert_allclose(intervals["accuracy"], stats.binomtest(27, 27).proportion_ci())
    assert_allclose(intervals["per_class"]["a"]["npv"], stats.binomtest(18, 18).proportion_ci())
    assert intervals["auc"][0] < 0.9
    assert intervals["balanced_accuracy"][0] < 0.9


def test_single_patient_has_no_intervals():
    site = Site(mean_size=30, has_mixed_labels=True)
    assert np.isnan(list(compute_all_intervals(site, site.draw_sample(1, 0)).values())).all()


def test_macro_average_has_no_interval_if_class_is_absent():
    labels = np.arange(40) % 2
    intervals = compute_metric_intervals(labels, np.eye(3)[labels], "abc")
    assert np.isnan([intervals["auc"], intervals["balanced_accuracy"]]).all()
