import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl.datasets.splitting import (
    SPLIT_FRACTIONS,
    TEST,
    assign_fold_splits,
    complete_splits,
    find_leaks,
)

COMMON_GROUP_COUNT = 200
split_problems = given(st.integers(3, 40), st.integers(1, 6), st.integers(0, 99))


def make_grouped_labels(rare_group_count, group_size):
    labels = np.repeat([0, 1], np.multiply([COMMON_GROUP_COUNT, rare_group_count], group_size))
    return labels, np.arange(len(labels)) // group_size


@split_problems
def test_complete_splits_stratifies_without_dividing_groups(rare_group_count, group_size, seed):
    labels, groups = make_grouped_labels(rare_group_count, group_size)
    splits = complete_splits(labels, groups, None, seed)
    assert not find_leaks(groups, splits)
    for label, total in enumerate((COMMON_GROUP_COUNT, rare_group_count)):
        group_counts = np.bincount(splits[labels == label], minlength=3) / group_size
        assert group_counts.min() > 0
        assert np.abs(group_counts - np.multiply(SPLIT_FRACTIONS, total)).max() < 1.5


@split_problems
def test_assign_fold_splits_tests_each_sample_once(rare_group_count, group_size, seed):
    labels, groups = make_grouped_labels(rare_group_count, group_size)
    is_test = [assign_fold_splits(labels, groups, fold, 3, seed) == TEST for fold in (1, 2, 3)]
    assert np.all(np.sum(is_test, axis=0) == 1)
