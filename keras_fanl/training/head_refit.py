"""Refit the linear head of a backbone classifier, once its features are final."""

import warnings
from collections.abc import Sequence
from functools import partial

import keras
import numpy as np
from scipy import ndimage
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.extmath import randomized_svd

from keras_fanl.augmentation import Augmentation
from keras_fanl.datasets import Dataset
from keras_fanl.graph.runner import run_model
from keras_fanl.models.preprocessing import add_preprocessing
from keras_fanl.models.stage_head import (
    NORM_EPSILON,
    FeatureBlock,
    build_feature_model,
    has_stage_head,
)
from keras_fanl.training.recipes import MAX_SMALL_DATASET, Plan
from keras_fanl.uncertainty.head import sample_fitting_split
from keras_fanl.uncertainty.probing import Features, build_extractor, extract_features
from keras_fanl_runtime.flips import VIEWS, make_view

L2_PENALTY = 50.0  # Relative to the summed loss, for standardized features
SCATTER_WEIGHT = 0.3  # Of the within-class covariance in the penalty, relative to the identity
SCATTER_RANK = 128
SHARPENING_FACTOR = 1.5  # Relative to `Augmentation.sharpness`
STD_FLOOR = 0.05  # Of a block's mean deviation, so that a nearly constant channel is not amplified
ABSENT_CLASS_LOGIT = -10.0  # The other logits sum to zero, so this one is never the largest.


def should_refit_head(network: keras.Model, dataset: Dataset, plan: Plan) -> bool:
    """Return whether the plan asks for a refit, and the network and the task allow it."""
    return plan.recipe.refit_head and has_stage_head(network) and not dataset.task.is_multi_label


def refit_head(
    network: keras.Model, dataset: Dataset, plan: Plan, class_totals: np.ndarray
) -> tuple[list[np.ndarray], Features]:
    """Fit a head on the training split, and on a second view of a small one.

    Args:
        network: A trained model with a stage head. It is not modified.
        dataset: The data.
        plan: The plan that was followed, whose augmentation determines the second view.
        class_totals: The relative total weight of each class, of shape (classes,).

    Returns:
        The weights for `replace_head`, and the features of the samples for the uncertainty head.
    """
    feature_model, blocks = build_feature_model(network)
    view_count = plan.count_views(dataset.input_shape)
    extractor = build_extractor(add_preprocessing(feature_model, dataset.format, view_count))
    train = sample_fitting_split(dataset.split("train"))
    features = extract_features(extractor, train)
    views = [features.logits]  # The first output of this extractor is the input of the head.
    if len(train.labels) <= MAX_SMALL_DATASET:
        transform = partial(make_second_view, augmentation=plan.augmentation)
        views.append(run_model(extractor, train.images, transform)[0])
    return fit_head_weights(np.stack(views), blocks, train.labels, class_totals), features


def make_second_view(images: np.ndarray, augmentation: Augmentation) -> np.ndarray:
    """Flip and sharpen a batch of shape (N, height, width, C), as far as `augmentation` allows.

    The images are sharpened along one axis, alternately. Resizing a file to a square blurs its
    longer axis, from which the head would otherwise infer the file's shape and the resize filter.
    """
    flips = VIEWS.get(augmentation.count_views(images.shape[1:]), (0,))
    images = make_view(images, flips[0]).astype("float32")
    for offset in 0, 1:
        part = images[offset::2]
        details = part - ndimage.uniform_filter1d(part, 3, axis=1 + offset)
        part += SHARPENING_FACTOR * augmentation.sharpness * details
    return images


def fit_head_weights(
    views: np.ndarray, blocks: Sequence[FeatureBlock], labels: np.ndarray, class_totals: np.ndarray
) -> list[np.ndarray]:
    """Return the mean of several logistic regressions, as weights for `replace_head`.

    In a short run the head lags behind the features, which change in each step. One regression
    would rely on the last stage, which has partly memorized the training samples. So the first
    reads the first two stages, and each further one reads one more.

    Args:
        views: The features of each sample in each view, of shape (views, N, features).
        blocks: The blocks that the last axis of `views` consists of.
        labels: The class indices, of shape (N,).
        class_totals: The relative total weight of each class, of shape (classes,).
    """
    counts = np.bincount(labels, minlength=len(class_totals))
    labels, features = np.tile(labels, len(views)), np.vstack(list(views))
    sample_weights = class_totals[labels] / counts[labels]
    sample_weights *= counts.sum() / sample_weights.sum()  # The views of a sample count as one.

    stage_indices, widths = np.transpose(blocks)
    mean, std = features.mean(axis=0), features.std(axis=0)
    block_means = [part.mean() for part in np.split(std, np.cumsum(widths)[:-1])]
    variance = np.square(std + STD_FLOOR * np.repeat(block_means, widths))
    features = (features - mean) / np.sqrt(variance + NORM_EPSILON)

    last_stages = np.unique(stage_indices)[1:] if stage_indices.any() else [0]
    kernel = np.zeros((features.shape[1], len(counts)))
    bias, classes = np.where(counts > 0, 0.0, ABSENT_CLASS_LOGIT), np.flatnonzero(counts)
    for last_stage in last_stages:
        columns = np.flatnonzero(np.repeat(stage_indices <= last_stage, widths))
        solution = _fit_regression(features[:, columns], labels, sample_weights) / len(last_stages)
        kernel[np.ix_(columns, classes)] += solution[:-1]
        bias[classes] += solution[-1]
    return [mean, variance, kernel, bias]


def _fit_regression(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coefficients above the intercepts, of shape (features + 1, distinct labels).

    The penalty on a coefficient vector w is wᵀ(I + `SCATTER_WEIGHT`·S)w, for the within-class
    covariance S. It discourages the directions in which patients and scanners differ.
    """
    residuals = features.copy()
    for label in np.unique(labels):
        residuals[labels == label] -= features[labels == label].mean(axis=0)
    rank = min(SCATTER_RANK, *residuals.shape)
    _, singular_values, directions = randomized_svd(residuals, rank, n_iter=2, random_state=0)
    reductions = 1 - (1 + SCATTER_WEIGHT * singular_values**2 / len(labels)) ** -0.5

    def whiten_rows(rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ directions.T * reductions) @ directions

    regression = LogisticRegression(alpha=L2_PENALTY, max_iter=200)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression.fit(whiten_rows(features), labels, sample_weight=weights)
    solution = np.vstack([whiten_rows(regression.coef_).T, regression.intercept_])
    # For two classes, scikit-learn returns the difference of the logits.
    return solution if solution.shape[1] > 1 else np.hstack([-solution / 2, solution / 2])
