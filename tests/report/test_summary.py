import numpy as np

from keras_fanl.metrics.classification import compute_metrics
from keras_fanl.metrics.intervals import compute_metric_intervals, compute_selective_intervals
from keras_fanl.metrics.selective import compute_selective_metrics
from keras_fanl.report.summary import summarize_results


def make_summary(image_count, error_count, groups=None, excluded_count=0, **entries):
    """Summarize a model whose errors are all in class "a" and are found only by the baseline."""
    labels = np.arange(image_count) % 2
    is_error = (labels == 0) & (np.arange(image_count) < 2 * error_count)
    probabilities = np.eye(2)[labels ^ is_error]
    scores = {"verdict": np.random.default_rng(0).random(image_count), "baseline": 1.0 * is_error}
    results = {
        "data": {"left_out": excluded_count, "patients": groups and len(set(groups))},
        "metrics": compute_metrics(labels, probabilities, "ab", "binary"),
        "intervals": compute_metric_intervals(labels, probabilities, "ab", groups=groups),
        "audit": {"test": {"label_errors": 0, "outliers": 0}},
        "referral": {"images": image_count, "referred": 0, "missed": error_count},
        "scores": {
            name: {
                "passes": 1,
                **compute_selective_metrics(values, is_error),
                "intervals": compute_selective_intervals(values, is_error, groups),
            }
            for name, values in scores.items()
        },
    }
    return " ".join(summarize_results(results | entries))


def test_summary_ranks_classes_and_scores_if_intervals_are_disjoint():
    summary = make_summary(300, 60)
    assert "weakest class is “a”: it finds 60.0%" in summary
    assert "a simpler score (baseline)" in summary


def test_binary_summary_states_sensitivity_and_specificity():
    summary = make_summary(30, 3)
    assert "100.0% of the 15 labelled “b” (95% interval: 78.2% to 100.0%), and 80.0%" in summary


def test_summary_ranks_nothing_on_three_errors():
    summary = make_summary(30, 3)
    assert "right on 90.0% of 30 images (95% interval: 73.5% to 97.9%)" in summary
    assert "weakest" not in summary
    assert "simpler" not in summary


def test_summary_gives_no_interval_or_ranking_for_one_patient():
    summary = make_summary(300, 60, groups=[0] * 300)
    assert "300 images from 1 patient (95% interval: too few to estimate)" in summary
    assert not any(word in summary for word in ("weakest", "simpler", "least sure", "nan"))


def test_summary_compares_subgroups_only_if_intervals_are_disjoint():
    def make_subgroup(accuracy, margin):
        interval = [accuracy - margin, accuracy + margin]
        return {"metrics": {"accuracy": accuracy}, "intervals": {"accuracy": interval}}

    sites = {
        "A": make_subgroup(0.9, 0.05),
        "B": make_subgroup(0.7, 0.05),
        "C": make_subgroup(0, np.nan),
    }
    sexes = {"F": make_subgroup(0.8, 0.15), "M": make_subgroup(0.7, 0.15)}
    summary = make_summary(30, 3, by={"site": sites, "sex": sexes})
    assert "where site is “B” (70.0%) than where it is “A” (90.0%)" in summary
    assert "sex" not in summary


def test_summary_counts_images_to_review():
    audit = {
        "train": {"label_errors": 2, "outliers": 0},
        "test": {"label_errors": 1, "outliers": 1},
    }
    assert "3 possibly wrong labels and 1 unusual image" in make_summary(30, 3, audit=audit)
    assert "review" not in make_summary(30, 3)


def test_summary_counts_excluded_images():
    assert "leaves out 1,200 images" in make_summary(30, 3, excluded_count=1200)
    assert "leaves out" not in make_summary(30, 3)
