import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from keras_fanl.augmentation import MODALITIES, Augmentation
from keras_fanl.models.backbone_classifier import build_backbone_classifier
from keras_fanl.models.backbones import open_backbone
from keras_fanl.models.stage_head import NORM_EPSILON, FeatureBlock, build_feature_model
from keras_fanl.training import RECIPES
from keras_fanl.training.head_refit import (
    L2_PENALTY,
    SCATTER_WEIGHT,
    STD_FLOOR,
    fit_head_weights,
    make_second_view,
    refit_head,
)
from keras_fanl.training.recipes import resolve_plan
from tests.helpers import draw_normal, make_dataset, run_eagerly, to_numpy, write_convnext

# Three stages, whose features are not sorted by stage.
BLOCKS = [FeatureBlock(0, 2), FeatureBlock(1, 2), FeatureBlock(2, 2), FeatureBlock(0, 2)]


def make_samples(classes):
    labels = np.array(classes)[np.minimum(np.arange(90) // 20, len(classes) - 1)]
    shared_noise = 3 * draw_normal(90, 1, seed=1)
    return (draw_normal(90, 8) + shared_noise + labels[:, None]) * np.arange(1, 9), labels


def compute_probabilities(features, weights):
    mean, variance, kernel, bias = weights
    return softmax((features - mean) / np.sqrt(variance + NORM_EPSILON) @ kernel + bias, axis=1)


@pytest.mark.parametrize(("classes", "class_count"), [([0, 1], 2), ([0, 1, 2], 3), ([0, 2], 3)])
def test_head_averages_balanced_regressions_with_a_scatter_penalty(classes, class_count):
    features, labels = make_samples(classes)
    weights = fit_head_weights(features[None], BLOCKS, labels, np.ones(class_count))

    std = features.std(axis=0)
    floors = STD_FLOOR * std.reshape(4, 2).mean(axis=1).repeat(2)
    standardized, parts = (features - features.mean(axis=0)) / (std + floors), []
    for x in standardized[:, [0, 1, 2, 3, 6, 7]], standardized:
        scatter = sum(np.cov(x[labels == k].T, ddof=0) * np.mean(labels == k) for k in classes)
        whitened = x @ linalg.inv(linalg.sqrtm(np.eye(len(scatter)) + SCATTER_WEIGHT * scatter))
        reference = LogisticRegression(alpha=L2_PENALTY, class_weight="balanced")
        parts.append(reference.fit(whitened, labels).predict_log_proba(whitened))
    expected = softmax(np.mean(parts, axis=0), axis=1)
    assert_allclose(compute_probabilities(features, weights)[:, classes], expected, atol=2e-3)


def test_views_of_a_sample_count_as_one_sample():
    features, labels = make_samples([0, 1, 2])
    fits = [fit_head_weights(np.stack([features] * n), BLOCKS, labels, np.ones(3)) for n in (1, 4)]
    assert_allclose(*(compute_probabilities(features, weights) for weights in fits), atol=2e-3)


@pytest.mark.parametrize(("modality", "axes"), [("mri", ()), ("oct", (2,)), ("cytology", (1, 2))])
def test_second_view_has_only_the_flips_that_the_modality_allows(modality, axes):
    images = draw_normal(3, 5, 5, 1)
    assert_array_equal(make_second_view(images, MODALITIES[modality]), np.flip(images, axes))


def test_second_view_sharpens_alternate_axes_and_does_not_modify_its_input():
    images = np.zeros((2, 3, 3, 1), "float32")
    images[:, 1, 1] = 4
    view = make_second_view(images, Augmentation(sharpness=0.5))[..., 0]
    expected = np.array([[0, -1, 0], [0, 6, 0], [0, -1, 0]])
    assert_allclose(view, [expected, expected.T], atol=1e-6)
    assert np.count_nonzero(images) == 2


def test_head_is_fitted_on_both_views_of_a_small_dataset():
    dataset = make_dataset((64, 64))
    backbone = open_backbone(write_convnext("convnext"))
    network = build_backbone_classifier(backbone, dataset.input_shape, 3, None)
    images = dataset.split("train").images
    plan = resolve_plan(RECIPES["default-backbone"], images.shape, "oct")
    with run_eagerly():
        weights, _ = refit_head(network, dataset, plan, np.ones(len(dataset.class_names)))

    views = np.vstack([images, make_second_view(images, plan.augmentation)]).clip(0, 255)
    expected = to_numpy(build_feature_model(network)[0](views / 127.5 - 1)).mean(axis=0)
    assert_allclose(weights[0], expected, atol=1e-4)
