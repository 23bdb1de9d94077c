"""The equations, gradients and argument checks of every attention layer."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_fanl import InputError, layers
from tests.helpers import draw_normal
from tests.layers import oracle
from tests.layers.helpers import call_layer, compute_gradients

pytestmark = pytest.mark.every_backend
SHAPES = [(2, 300, 8), (2, 20, 17, 8), (2, 6, 9, 7, 8)]  # More positions than `MapGate` folds


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_output_matches_oracle_in_both_data_formats(make_layer, shape):
    x, channels_last = draw_normal(*shape), make_layer()
    expected = call_layer(channels_last, x)
    assert_allclose(expected, oracle.apply_layer(channels_last, x), atol=2e-5)
    transposed, channels_first = np.moveaxis(x, -1, 1), make_layer(data_format="channels_first")
    channels_first.build(transposed.shape)
    channels_first.set_weights(channels_last.get_weights())
    assert_allclose(np.moveaxis(call_layer(channels_first, transposed), 1, -1), expected, atol=2e-5)


@pytest.mark.parametrize("shape", [(2, 3, 45, 4), (2, 5, 61, 4), (1, 3, 4, 34, 4)], ids=str)
def test_wide_map_matches_oracle(shape):
    x, layer = draw_normal(*shape), layers.FANL()
    assert_allclose(call_layer(layer, x), oracle.apply_layer(layer, x), atol=2e-5)


def test_reloaded_model_accepts_dynamic_spatial_sizes(make_layer):
    inputs, layer = keras.Input((None, None, 8)), make_layer()
    model = keras.Model(inputs, layer(inputs))
    assert model.output_shape == (None, None, None, 8)
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert loaded.layers[1].get_config() == layer.get_config()
    for x in draw_normal(2, 5, 4, 8), draw_normal(2, 9, 11, 8), draw_normal(2, 3, 3, 8):
        assert_allclose(loaded.predict_on_batch(x), oracle.apply_layer(layer, x), atol=2e-5)


def test_fit_reduces_loss_of_subclassed_model(make_layer):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention = make_layer()

        def call(self, x):
            return self.attention(x)

    x, model = draw_normal(8, 5, 5, 64), Network()
    model.compile(keras.optimizers.SGD(1.0), "mse")
    losses = [model.train_on_batch(x, 0 * x) for _ in range(8)]
    assert losses[-1] < losses[0]


def test_every_trainable_weight_has_nonzero_gradient(make_layer):
    layer, x = make_layer(), draw_normal(8, 4, 4, 128) * 0.5
    layer.build(x.shape)
    assert all(np.any(gradient) for gradient in compute_gradients(layer, x, training=False))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_oracle_and_has_finite_gradients(make_layer, policy):
    x, layer = draw_normal(4, 4, 4, 8), make_layer(dtype=policy)
    y = call_layer(layer, x)
    assert y.dtype.name == policy.removeprefix("mixed_")
    assert_allclose(y.astype("float32"), oracle.apply_layer(layer, x), rtol=0.03, atol=0.01)
    gradients = compute_gradients(layer, np.full_like(x, 1e4), training=True)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("shape", [(4, 4, 4, 8), (4, 4, 4, 1), (4, 1, 1, 8)], ids=str)
def test_output_and_gradients_are_finite_for_degenerate_input(make_layer, shape):
    # Samples that are zero, constant, very large and ordinary
    x, layer = draw_normal(*shape), make_layer()
    x[0], x[1], x[2] = 0, 1, 1e4 * x[2]
    assert np.isfinite(call_layer(layer, x)).all()
    gradients = compute_gradients(layer, x, training=True)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_build_rejects_rank_2_input(make_layer):
    with pytest.raises(InputError, match=r"shape=\(2, 8\)"):
        make_layer()(draw_normal(2, 8))


def test_init_rejects_unknown_data_format(make_layer):
    with pytest.raises(InputError, match="data_format='last'"):
        make_layer(data_format="last")


def test_init_rejects_unknown_keyword(make_layer):
    with pytest.raises(ValueError, match="ratio"):
        make_layer(ratio=2)


def test_eca_derives_kernel_size_from_channel_count():
    for channel_count, kernel_size in {16: 3, 32: 3, 64: 3, 128: 5, 256: 5}.items():
        layer = layers.ECA()
        layer.build((None, 4, 4, channel_count))
        assert layer.count_params() == kernel_size


@pytest.mark.parametrize("layer_class", [layers.PlainGates, layers.CBAM])
def test_residual_control_matches_oracle(layer_class):
    layer, x = layer_class(residual=True), draw_normal(*SHAPES[1])
    assert_allclose(call_layer(layer, x), oracle.apply_layer(layer, x), atol=2e-5)
    assert layer_class.from_config(layer.get_config()).residual
