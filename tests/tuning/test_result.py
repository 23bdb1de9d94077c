import pytest
from scipy import stats

from keras_fanl.tuning import SearchResult

REPEATS = {"3": [0.91, 0.93, 0.92], "5": [0.9, 0.9, 0.91], "paper": [0.9, 0.92, 0.915]}


def test_p_value_matches_bonferroni_corrected_welch_test():
    # One tail times two candidates equals the two-tailed value.
    expected = stats.ttest_ind(REPEATS["3"], REPEATS["paper"], equal_var=False).pvalue
    assert SearchResult([], REPEATS).p_value == pytest.approx(expected)


def test_summary_reports_difference_within_seed_variation_as_not_significant():
    assert "not significant" in SearchResult([], REPEATS).format_summary()
