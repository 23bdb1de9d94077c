"""Keras's layer contracts, for every attention layer: freezing, quantization, dtypes, batches."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_fanl import InputError
from keras_fanl.layers import FANL, PlainGates
from tests.helpers import draw_normal, to_tensor
from tests.layers import oracle
from tests.layers.helpers import call_layer

pytestmark = pytest.mark.every_backend
SHAPE = (4, 5, 6, 8)


def build_model(layer, *head):
    """Return a model that calls `layer`, with a guide if it accepts one, and then `head`."""
    inputs = keras.Input(SHAPE[1:])
    guide = {"guide": inputs[:, ::2]} if isinstance(layer, FANL | PlainGates) else {}
    outputs = layer(inputs, **guide)
    for head_layer in head:
        outputs = head_layer(outputs)
    return keras.Model(inputs, outputs)


def reload_model(model):
    model.save("model.keras")
    return keras.saving.load_model("model.keras")


@pytest.fixture
def enable_float64():
    previous_mode = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    yield
    keras.config.set_x64_mode(previous_mode)


def test_constructor_freezes_layer_also_after_reloading(make_layer):
    frozen, x = build_model(make_layer(trainable=False)), draw_normal(*SHAPE)
    for model in frozen, reload_model(frozen):
        assert model.trainable_weights == []
        expected = model.get_weights()
        call_layer(model, x, training=True)
        for actual, weight in zip(model.get_weights(), expected, strict=True):
            assert_array_equal(actual, weight)


def test_frozen_layer_can_be_unfrozen(make_layer):
    layer = make_layer(trainable=False)
    model = build_model(layer)
    layer.trainable = True
    assert len(model.trainable_weights) == len(build_model(make_layer()).trainable_weights)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_int8_quantized_model_reloads(make_layer):
    model, x = build_model(make_layer(), keras.layers.Dense(3)), draw_normal(*SHAPE)
    unquantized_outputs = call_layer(model, x)
    model.quantize("int8", verbose=False)
    loaded = reload_model(model)
    assert loaded.layers[-1].quantization_mode == "int8"
    outputs = call_layer(loaded, x)
    assert_array_equal(outputs, call_layer(model, x))
    assert_allclose(outputs, unquantized_outputs, atol=0.1)


@pytest.mark.usefixtures("enable_float64")
def test_float64_matches_oracle_in_double_precision(make_layer):
    layer, x = make_layer(dtype="float64"), np.random.default_rng(0).standard_normal(SHAPE)
    assert call_layer(layer, x, training=True).dtype == "float64"
    assert {weight.dtype for weight in layer.weights} == {"float64"}
    assert_allclose(call_layer(layer, x), oracle.apply_layer(layer, x), rtol=0, atol=1e-11)


@pytest.mark.usefixtures("enable_float64")
@pytest.mark.parametrize("arguments", [{}, {"fusion_weights": (0.1, 0.2, 0.7)}], ids=str)
def test_float64_guide_and_details_match_oracle(arguments):
    rng, layer = np.random.default_rng(0), FANL(dtype="float64", **arguments)
    x, guide = rng.standard_normal(SHAPE), rng.standard_normal((4, 7, 3, 2))
    y, details = call_layer(layer, x, guide=guide, return_details=True)
    assert {value.dtype.name for value in details.values()} == {"float64"}
    assert_allclose(y, oracle.apply_fanl(layer, x, guide)[0], rtol=0, atol=1e-11)


@pytest.mark.parametrize("training", [False, True])
def test_empty_batch_returns_empty_output_and_keeps_weights(make_layer, training):
    model = build_model(make_layer())
    expected = model.get_weights()
    assert call_layer(model, draw_normal(0, *SHAPE[1:]), training=training).shape == (0, *SHAPE[1:])
    for actual, weight in zip(model.get_weights(), expected, strict=True):
        assert_array_equal(actual, weight)


@pytest.mark.parametrize("layer_class", [FANL, PlainGates])
@pytest.mark.parametrize(("batch_size", "guide_batch_size"), [(1, 3), (3, 1), (2, 4)])
def test_call_rejects_guide_with_other_batch_size(layer_class, batch_size, guide_batch_size):
    x, guide = (to_tensor(draw_normal(size, 5, 8)) for size in (batch_size, guide_batch_size))
    with pytest.raises(InputError, match=rf"batch size.*guide.shape=\({guide_batch_size}, 5, 8\)"):
        layer_class()(x, guide=guide)
