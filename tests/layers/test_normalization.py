"""`FANL(normalize=True)` and its `FeatureNorm` sublayers."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl.layers._feature_norm import FeatureNorm
from tests.helpers import draw_normal, to_numpy, to_tensor
from tests.layers.helpers import call_layer

MIN_GATE_STD = 0.02


def compute_gate_std(layer, x):
    """Return the channel gate's standard deviation across samples, averaged over channels."""
    _, details = call_layer(layer, x, return_details=True)
    return details["channel_attention"].std(axis=0).mean()


def draw_features(sample_count, seed=0):
    """Return non-negative feature maps whose channel means vary across samples."""
    offsets = draw_normal(sample_count, 1, 16, seed=seed + 1)
    return np.maximum(draw_normal(sample_count, 6, 16, seed=seed) + offsets, 0)


@pytest.mark.every_backend
def test_feature_norm_matches_stock_batch_normalization():
    x, results = to_tensor(3 + 2 * draw_normal(8, 5)), []
    stock = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, center=False, scale=False)
    for layer in FeatureNorm(), stock:
        layer.build(x.shape)
        with keras.StatelessScope():
            gradient = ops.grad(lambda x, layer=layer: ops.exp(layer(x, training=True)))(x)
        results.append([gradient, layer(x, training=True), layer(x), *layer.weights])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5)


@pytest.mark.every_backend
@pytest.mark.parametrize("batch_size", [1, 2])
def test_feature_norm_standardizes_small_batches(batch_size):
    layer, batches = FeatureNorm(), 3 + 0.1 * draw_normal(120, batch_size, 64)
    training_outputs = [to_numpy(layer(batch, training=True)) for batch in batches][-10:]
    for outputs in np.concatenate(training_outputs), to_numpy(layer(batches[:, 0])):
        assert abs(outputs.mean()) < 0.1
        assert 0.8 < outputs.std() < 1.25


def test_norm_sublayers_are_found_as_batch_normalization():
    layer = FANL(normalize=True)
    layer.build((None, 6, 16))
    norms = find_layers(layer, keras.layers.BatchNormalization, sublayers=True)
    assert list(norms) == ["descriptor_norm", "score_norm"]


@pytest.mark.every_backend
def test_channel_gate_depends_on_input_only_through_memberships():
    layer, x = FANL(normalize=True, membership_only=True), draw_features(32)
    assert compute_gate_std(layer, x) > MIN_GATE_STD
    layer.centers.assign(np.zeros(3))  # Equal centres make μ = 1/K for every descriptor.
    assert compute_gate_std(layer, x) < 1e-4


@pytest.mark.parametrize(("normalize", "is_dead"), [(True, False), (False, True)])
def test_trained_channel_gate_is_dead_only_in_paper_form(normalize, is_dead):
    x, layer = draw_features(32), FANL(normalize=normalize)
    labels = x[..., :4].mean(axis=1).argmax(axis=1)
    head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), layer, *head])
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    for _ in range(100):
        model.train_on_batch(x, labels)
    assert (compute_gate_std(layer, draw_features(64, seed=2)) < MIN_GATE_STD) == is_dead
