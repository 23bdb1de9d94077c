from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_fanl import InputError
from keras_fanl.benchmarking import summarize
from keras_fanl.benchmarking.records import REQUIRED_COLUMNS, write_records
from keras_fanl.benchmarking.significance import (
    compute_differences,
    compute_paired_difference,
    estimate_mean,
)
from keras_fanl.benchmarking.summary import format_mean

ACCURACIES = {
    "fanl": [84.1, 84.9, 83.8, 85.0, 84.3],
    "cnn": [82.5, 83.4, 82.0, 83.1, 82.6],
    "k2": [84.4, 84.0, 85.1, 84.8, 84.2],
}


def write_runs(accuracies, **columns):
    defaults = {**dict.fromkeys(REQUIRED_COLUMNS, 0.5), "split": "test", **columns}
    rows = [
        {**defaults, "variant": variant, "seed": seed, "accuracy": value / 100}
        for variant, values in accuracies.items()
        for seed, value in enumerate(values)
    ]
    write_records(Path("runs.csv"), rows)
    return "runs.csv"


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=8, unique=True))
def test_estimate_mean_matches_scipy_t_interval(values):
    estimate = estimate_mean(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_interval_of_bounded_score_is_in_range_or_undefined(values):
    _, _, low, high = estimate_mean(values, (0, 1))
    assert 0 <= low < high <= 1 or np.isnan([low, high]).all()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.4, 0.56], "0.48 ± 0.11 (too few to estimate)"),
        ([1.0, 1.0, 1.0], "1.00 ± 0.00 (too few to estimate)"),
        ([1.0, 0.98, 0.96], "0.98 ± 0.02 (0.93 to 1.00)"),
    ],
)
def test_format_mean_omits_uninformative_interval(values, expected):
    assert format_mean(np.array(values), ".2f", maximum=1) == expected


def test_paper_t_test_is_one_tailed_except_for_cluster_count():
    differences = summarize(write_runs(ACCURACIES)).differences
    for variant, tail_count in ("cnn", 1), ("k2", 2):
        values, reference = ACCURACIES[variant], ACCURACIES["fanl"]
        difference = np.mean(values) - np.mean(reference)
        standard_error = np.sqrt((np.var(values, ddof=1) + np.var(reference, ddof=1)) / 5)
        expected = tail_count * stats.t.sf(abs(difference) / standard_error, 8)
        assert differences[variant].mean == pytest.approx(difference)
        assert differences[variant].paper_p == pytest.approx(expected)
    assert differences["cnn"].high < 0
    assert differences["k2"].low < 0 < differences["k2"].high


def test_accuracy_table_reports_paired_p_value():
    header, _, _, row = summarize(write_runs(ACCURACIES)).tables()["Accuracy"]
    expected = stats.ttest_rel(ACCURACIES["k2"], ACCURACIES["fanl"]).pvalue
    assert row[header.index("p, paired")] == f"{expected:.2f}"


def test_paired_difference_pairs_runs_by_common_seed():
    difference = compute_paired_difference(
        {3: 82.0, 1: 80.5, 2: 85.0, 9: 10.0}, {1: 80.0, 2: 84.0, 3: 81.8, 4: 99.0}
    )
    expected = stats.ttest_rel([80.5, 85.0, 82.0], [80.0, 84.0, 81.8])
    assert difference[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_dunnett_correction_limits_false_positive_rate():
    rng, smallest_p_values = np.random.default_rng(0), []
    for _ in range(20):
        scores = {index: dict(enumerate(row)) for index, row in enumerate(rng.normal(size=(7, 5)))}
        differences = compute_differences(scores, 0).values()
        smallest_p_values.append(np.min([(d.corrected_p, d.paper_p) for d in differences], axis=0))
    corrected_count, uncorrected_count = (np.array(smallest_p_values) < 0.05).sum(axis=0)
    assert corrected_count <= 2 < uncorrected_count


@pytest.mark.parametrize(
    "accuracies", [{"cnn": [80], "se": [81]}, {"cnn": [80, 80], "se": [81, 81]}]
)
def test_tables_omit_tests_without_seed_variance(accuracies):
    summary = summarize(write_runs(accuracies))
    summary.save(Path())
    assert summary.tables()["Accuracy"][2][3] == "+1.00 (too few to estimate)"
    assert "nan" not in Path("tables.md").read_text(encoding="utf-8")


def test_tables_escape_markup_in_class_names():
    path = write_runs({"fanl": [84.1]}, **{r"f1: <b>|$x_1$ \input{y} 5%": 0.5})
    summarize(path).save(Path())
    assert r"\<b\>\|\$x\_1\$ \\input{y}" in Path("tables.md").read_text(encoding="utf-8")
    latex = Path("tables.tex").read_text(encoding="utf-8")
    assert r"\input" not in latex
    assert r"5\%" in latex


def test_save_writes_nothing_if_a_foreign_file_would_be_replaced():
    Path("tables.tex").write_text("draft")
    with pytest.raises(InputError, match=r"tables\.tex"):
        summarize(write_runs({"fanl": [84.1]})).save(".")
    assert Path("tables.tex").read_text() == "draft"
    assert not Path("tables.md").exists()


@pytest.mark.parametrize("text", ["", "variant;seed\ncnn;1\n", ",".join(REQUIRED_COLUMNS) + "\nx"])
def test_summarize_rejects_invalid_file(text):
    Path("runs.csv").write_text(text)
    with pytest.raises(InputError, match=r"runs\.csv"):
        summarize("runs.csv")
