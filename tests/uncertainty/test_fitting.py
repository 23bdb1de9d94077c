"""The head's layers equal their equations, evaluated with SciPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.covariance import LedoitWolf

from keras_fanl.layers import ImageStatistics
from keras_fanl.uncertainty.fitting import fit_head
from keras_fanl.uncertainty.gaussians import Gaussians
from keras_fanl.uncertainty.probing import Features
from keras_fanl_runtime.hesitation import OOD_HESITATION, REACH, STEEPNESS
from tests.helpers import draw_normal, to_numpy


def make_features(count, seed):
    """Return three overlapping classes, with logits that are overconfident by a factor of 3."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    descriptors = rng.normal(size=(count, 10)) + 2 * np.eye(10)[labels]
    arrays = 6 * descriptors[:, :3], descriptors, rng.normal(size=(count, 4))
    return Features(*(array.astype("float32") for array in arrays), labels)


def compute_log_densities(train, labels, samples):
    """Return each class's log density at `samples`, and its squared Mahalanobis distance."""
    means = np.stack([train[labels == label].mean(axis=0) for label in range(3)])
    residuals, prior_count = train - means[labels], 2 * train.shape[1]
    pooled = LedoitWolf(assume_centered=True).fit(residuals).covariance_
    densities, distances = [], []
    for label, mean in enumerate(means):
        rows = residuals[labels == label]
        covariance = (rows.T @ rows + prior_count * pooled) / (len(rows) + prior_count)
        distribution = stats.multivariate_normal(mean, covariance)
        densities.append(distribution.logpdf(samples))
        distances.append(2 * (distribution.logpdf(mean) - densities[-1]))
    return np.transpose(densities), np.transpose(distances)


def test_nearest_distances_equal_scipy():
    train, test = make_features(60, 0), make_features(20, 1)
    gaussians = Gaussians.fit(train.descriptors.astype(float), train.labels, 3)
    _, expected = compute_log_densities(train.descriptors, train.labels, test.descriptors)
    actual = gaussians.compute_nearest_distances(test.descriptors)
    assert_allclose(actual, expected.min(axis=1), rtol=1e-4)


@pytest.mark.every_backend
def test_head_follows_its_equations():
    train, val, class_weights = make_features(600, 0), make_features(1000, 1), np.array([1, 1, 1.2])
    head = fit_head(train, val, [4, 6], class_weights)
    outputs = head.compute_outputs(*val[:3])
    temperature, scale = to_numpy([head.verdict.temperature, head.verdict.gaussian_scale])
    assert temperature == pytest.approx(3, rel=0.15)
    expected = special.softmax(val.logits / temperature - np.log(class_weights), axis=1)
    assert_allclose(outputs["probabilities"], expected, atol=1e-3)

    deviation = train.descriptors.std(axis=0) + 0.05 * train.descriptors.std(axis=0).mean()
    scaled = [(x.descriptors - train.descriptors.mean(axis=0)) / deviation for x in (train, val)]
    train_units, val_units = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in scaled)
    densities, distances = compute_log_densities(train_units, train.labels, val_units)
    gaussian = 2 * densities / np.sqrt(1 + distances.min(axis=1, keepdims=True))
    expected = special.softmax((val.logits + scale * gaussian) / (2 * temperature), axis=1)
    assert_allclose(outputs["support"], expected, atol=1e-3)
    assert_allclose(outputs["membership"], expected[range(1000), val.logits.argmax(1)], atol=1e-3)

    assert np.quantile(outputs["hesitation"], 0.9) <= 1.01 * REACH**-STEEPNESS
    assert 0 < np.mean(outputs["hesitation"] > OOD_HESITATION) < 0.04
    scaled_up = head.compute_outputs(val.logits, 10 * val.descriptors, val.statistics)
    assert np.median(scaled_up["hesitation"]) > 0.99


@pytest.mark.every_backend
@pytest.mark.parametrize("shape", [(7, 2), (5, 6, 3), (4, 1, 5, 1)])
def test_image_statistics_equal_numpy(shape):
    images = draw_normal(3, *shape)
    images[0] = 0.1
    gray = images.mean(axis=-1)[1:]
    axes = tuple(range(1, gray.ndim))
    steps = [np.diff(gray, axis=axis) for axis in axes if gray.shape[axis] > 1]
    roughness = sum(np.square(step).mean(axis=axes) for step in steps)
    actual = to_numpy(ImageStatistics((-1, 1))(images))
    assert_allclose(np.exp(actual[1:, :2]).T, [gray.var(axis=axes), roughness], rtol=1e-4)
    assert_allclose(actual[0, :2], np.log(1e-20), rtol=1e-6)
    saturation = np.interp(images, [0.96, 1], [0, 1]).reshape(3, -1).mean(axis=1)
    assert_allclose(actual[:, 2], saturation, atol=1e-5)
    assert_allclose(actual[:, 3:], images.mean(axis=axes), atol=1e-6)
