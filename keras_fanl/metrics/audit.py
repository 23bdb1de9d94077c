"""Scores for label errors and outliers, cross-fitted on a network's descriptors.

`descriptors` has shape (N, features), and `groups` holds each sample's patient, or a distinct value
for each independent sample. A sample is scored only by the samples of other groups.
"""

from collections.abc import Iterator

import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import NearestNeighbors

from keras_fanl_runtime.tasks import MISSING_LABEL

FOLD_COUNT = 5
MAX_FITTING_SAMPLES = 10_000
L2_PENALTY = 0.3  # Of the logistic regression, for descriptors of unit mean square norm
MAX_SUSPECT_PROBABILITY = 0.1
NEIGHBOR_COUNT = 10
OUTLIER_DEVIATIONS = 3.0  # The limit on the robust z-score


def cross_fit_probabilities(
    descriptors: np.ndarray, labels: np.ndarray, groups: np.ndarray, class_count: int
) -> np.ndarray:
    """Return out-of-fold probabilities of a linear classifier with balanced classes.

    Args:
        descriptors: Shape (N, features).
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
        groups: Shape (N,).
        class_count: The number of classes.

    Returns:
        Shape (N, classes). An entry is NaN if the other folds have no example of its class, or
        of the absence of its finding.
    """
    features = _standardize_descriptors(descriptors)
    probabilities = np.full((len(labels), class_count), np.nan)
    for fitting, scored in _iter_folds(groups):
        if labels.ndim == 1:
            probabilities[scored] = _fit_and_predict(
                features[fitting], labels[fitting], features[scored], class_count
            )
            continue
        for index, column in enumerate(labels.T):
            labeled = fitting[column[fitting] != MISSING_LABEL]
            binary = _fit_and_predict(features[labeled], column[labeled], features[scored], 2)
            probabilities[scored, index] = binary[:, 1]
    return probabilities


def score_labels(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each sample's label, and the label to consider instead.

    A multi-label sample is scored by its least probable entry, which the suggestion inverts. If
    the given label is the most probable one, or cannot be scored, it is also the suggestion.

    Args:
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
        probabilities: Out-of-sample probabilities, (N, classes). They can be NaN.

    Returns:
        Probabilities of shape (N,), which can be NaN, and labels in the shape of `labels`.
    """
    rows = np.arange(len(labels))
    if labels.ndim == 1:
        given = probabilities[rows, labels]
        most_probable = np.nan_to_num(probabilities).argmax(axis=1)
        return given, np.where(np.isnan(given), labels, most_probable)
    entries = np.where(labels == 1, probabilities, 1 - probabilities)
    entries[labels == MISSING_LABEL] = np.nan
    worst = np.nan_to_num(entries, nan=np.inf).argmin(axis=1)
    given, suggested = entries[rows, worst], labels.copy()
    is_doubted = given < 0.5
    suggested[is_doubted, worst[is_doubted]] = labels[is_doubted, worst[is_doubted]] == 0
    return given, suggested


def flag_label_errors(
    labels: np.ndarray, label_probabilities: np.ndarray, suggested_labels: np.ndarray
) -> np.ndarray:
    """Return a mask (N,) of the labels that are improbable and have a better alternative."""
    has_alternative = (suggested_labels != labels).reshape(len(labels), -1).any(axis=1)
    return has_alternative & (label_probabilities < MAX_SUSPECT_PROBABILITY)


def compute_outlier_scores(descriptors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the robust z-score of each sample's log distance to its 10th nearest neighbour.

    The scores have shape (N,). They are NaN if there is one group, or if most distances are equal.
    """
    features, distances = _standardize_descriptors(descriptors), np.full(len(groups), np.nan)
    for fitting, scored in _iter_folds(groups):
        neighbors = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, len(fitting)))
        distances[scored] = neighbors.fit(features[fitting]).kneighbors(features[scored])[0][:, -1]
    log_distances = np.log(distances + 1e-6)
    deviation = stats.median_abs_deviation(log_distances, scale="normal")
    return (log_distances - np.median(log_distances)) / (deviation or np.nan)


def _standardize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    centered = descriptors - descriptors.mean(axis=0, dtype=float)
    deviations = centered.std(axis=0)
    deviations += 0.05 * deviations.mean() + 1e-12  # A channel can be almost constant.
    return (centered / deviations / np.sqrt(len(deviations))).astype("float32")


def _iter_folds(groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices to fit on and the indices to score, unless there is only one group."""
    rng, fold_count = np.random.default_rng(0), min(FOLD_COUNT, len(np.unique(groups)))
    if fold_count > 1:
        folds = GroupKFold(fold_count, shuffle=True, random_state=0)
        for fitting, scored in folds.split(groups, groups=groups):
            yield rng.permutation(fitting)[:MAX_FITTING_SAMPLES], scored


def _fit_and_predict(
    features: np.ndarray, labels: np.ndarray, queries: np.ndarray, class_count: int
) -> np.ndarray:
    probabilities = np.full((len(queries), class_count), np.nan)
    if len(present := np.unique(labels)) > 1:
        classifier = LogisticRegression(alpha=L2_PENALTY, class_weight="balanced", max_iter=500)
        probabilities[:, present] = classifier.fit(features, labels).predict_proba(queries)
    return probabilities
