import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose

from keras_fanl.layers import SpreadPool
from keras_fanl.models.stage_head import (
    NORM_EPSILON,
    apply_stage_head,
    build_feature_model,
    replace_head,
)
from tests.helpers import draw_normal, to_numpy, to_tensor

pytestmark = pytest.mark.every_backend


def build_network():
    """Return a network whose two stages are its input and every second position of it."""
    inputs = keras.Input((4, 6, 3))
    return keras.Model(inputs, apply_stage_head([inputs, layers.MaxPooling2D(1, 2)(inputs)], 2))


def compute_features(images):
    stages = images, images[:, ::2, ::2]
    spreads = [reduce(x, axis=(1, 2)) for x in stages for reduce in (np.std, np.max)]
    return np.hstack([x.mean(axis=(1, 2)) for x in stages] + spreads)


def test_features_are_the_mean_deviation_and_maximum_of_each_stage():
    model, blocks = build_feature_model(build_network())
    images = draw_normal(5, 4, 6, 3) + 100
    assert_allclose(to_numpy(model(images)), compute_features(images), rtol=1e-4)
    assert blocks == [(index, 3) for index in (0, 1, 0, 0, 1, 1)]


def test_head_can_be_replaced_twice_and_leaves_the_network_unchanged():
    images, network = draw_normal(5, 4, 6, 3), build_network()
    model = network
    for seed in 1, 2:
        mean, kernel = draw_normal(18, seed=seed), draw_normal(18, 2, seed=seed)
        model = replace_head(model, [mean, np.full(18, 4 - NORM_EPSILON), kernel, np.ones(2)])
        expected = (compute_features(images) - mean) / 2 @ kernel + 1
        assert_allclose(to_numpy(model(images)), expected, atol=1e-2)
    assert not to_numpy(network(images)).any()


def test_spread_of_a_constant_map_has_a_finite_gradient():
    layer = SpreadPool()
    gradient = ops.grad(lambda x: ops.sum(sum(layer(x, training=True))))
    assert np.isfinite(to_numpy(gradient(to_tensor(np.ones((2, 3, 3, 4), "float32"))))).all()
