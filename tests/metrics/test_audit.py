import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from keras_fanl.metrics.audit import (
    OUTLIER_DEVIATIONS,
    compute_outlier_scores,
    cross_fit_probabilities,
    flag_label_errors,
    score_labels,
)
from keras_fanl_runtime.tasks import MISSING_LABEL


def make_clusters(seed=0, count=120):
    """Return descriptors of three separated classes, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    return rng.normal(5 * np.eye(3).repeat(8, axis=1)[labels]), labels


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_changed_labels_are_the_least_probable(seed):
    descriptors, true_labels = make_clusters(seed)
    labels = true_labels.copy()
    labels[:6] = (labels[:6] + 1) % 3
    probabilities = cross_fit_probabilities(descriptors, labels, np.arange(120), 3)
    label_probabilities, suggested = score_labels(labels, probabilities)
    assert set(label_probabilities.argsort()[:6]) == set(range(6))
    assert_array_equal(suggested, true_labels)
    assert not flag_label_errors(labels, label_probabilities, suggested)[6:].any()


def test_images_of_one_patient_do_not_confirm_each_others_labels():
    descriptors, labels = make_clusters()
    patient = np.arange(0, 30, 3)
    descriptors = np.hstack([descriptors, np.isin(np.arange(120), patient)[:, None].repeat(24, 1)])
    labels[patient] = 1
    by_image = np.arange(120)
    by_patient = np.where(np.isin(by_image, patient), 0, by_image)
    for groups, expected in (by_image, 1), (by_patient, 0):
        probabilities = cross_fit_probabilities(descriptors, labels, groups, 3)
        assert (probabilities[patient].argmax(axis=1) == expected).all()


def test_the_only_example_of_a_class_is_not_suspect():
    descriptors, labels = make_clusters()
    labels[0] = 3
    scores = score_labels(labels, cross_fit_probabilities(descriptors, labels, np.arange(120), 4))
    assert_array_equal(np.isnan(scores[0]), np.arange(120) == 0)
    assert not flag_label_errors(labels, *scores).any()


def test_multi_label_audit_inverts_the_wrong_entry_and_skips_missing_ones():
    descriptors, classes = make_clusters()
    expected = np.eye(3, dtype=int)[classes]
    expected[1], expected[2, 0] = MISSING_LABEL, MISSING_LABEL
    labels = expected.copy()
    labels[0, 2] = 1
    probabilities = cross_fit_probabilities(descriptors, labels, np.arange(120), 3)
    label_probabilities, suggested = score_labels(labels, probabilities)
    assert_array_equal(suggested, expected)
    assert_allclose(label_probabilities[:2], [probabilities[0, 2], np.nan])


def test_outliers_are_found_even_if_they_are_duplicates():
    descriptors, _ = make_clusters()
    descriptors[:4] = -6
    scores = compute_outlier_scores(descriptors, np.arange(120))
    assert_array_equal(np.flatnonzero(scores > OUTLIER_DEVIATIONS), range(4))


def test_one_patient_has_no_scores():
    descriptors, labels = make_clusters()
    assert np.isnan(cross_fit_probabilities(descriptors, labels, np.zeros(120), 3)).all()
    assert np.isnan(compute_outlier_scores(descriptors, np.zeros(120))).all()
