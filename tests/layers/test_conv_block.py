"""`ConvBlock` against the four stock layers that it fuses."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose

from keras_fanl.layers import ConvBlock
from tests.helpers import draw_normal, to_numpy, to_tensor

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize(
    ("spatial_shape", "pool_size"), [((9,), 2), ((7, 8), 2), ((3, 4), 1), ((4, 5, 6), 2)]
)
def test_outputs_gradients_and_statistics_match_stock_layers(spatial_shape, pool_size):
    rank, x = len(spatial_shape), draw_normal(4, *spatial_shape, 3)
    fused = keras.Sequential(
        [keras.Input(x.shape[1:]), ConvBlock(6, [1] * rank, [pool_size] * rank)]
    )
    stock = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            getattr(layers, f"Conv{rank}D")(6, 3, padding="same"),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
            layers.ReLU(),
            getattr(layers, f"MaxPooling{rank}D")(pool_size),
        ]
    )
    # Some values of γ are negative. The last weight is the moving variance.
    weights = [draw_normal(*weight.shape, seed=seed) for seed, weight in enumerate(fused.weights)]
    weights[-1] = np.abs(weights[-1])
    results = []
    for model in fused, stock:
        model.set_weights(weights)
        with keras.StatelessScope():
            input_gradient = ops.grad(lambda x, m=model: ops.square(m(x, training=True)))(
                to_tensor(x)
            )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.train_on_batch(x, draw_normal(4, *model.output_shape[1:]))
        results.append([to_numpy(input_gradient), model.predict_on_batch(x), *model.get_weights()])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=2e-4, rtol=1e-4)


def test_frozen_block_does_not_update_moving_statistics():
    block, x = ConvBlock(4, (1, 1), (2, 2), trainable=False), draw_normal(4, 6, 6, 3)
    assert_allclose(to_numpy(block(x, training=True)), to_numpy(block(x)))
    assert not block.moving_mean.numpy().any()


@pytest.mark.parametrize("strides", [(2, 2, 2), (4, 1, 2)], ids=str)
@pytest.mark.parametrize("depth", [7, 8])
def test_strided_3d_convolution_matches_stock_operation(depth, strides):
    block, x = ConvBlock(4, strides, (1, 1, 1)), to_tensor(draw_normal(2, depth, 6, 5, 3))
    y = block(x)
    expected = (ops.conv(x, block.kernel, strides, "same") + block.bias) / (1 + 1e-5) ** 0.5
    assert_allclose(to_numpy(y), to_numpy(ops.relu(expected)), atol=1e-5)
