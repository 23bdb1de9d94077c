import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import ops
from numpy.testing import assert_allclose

from keras_fanl import InputError, fuzzy
from keras_fanl.backend import jit_if_jax
from keras_fanl.layers import FANL
from tests.helpers import draw_normal, to_numpy, to_tensor
from tests.layers import oracle
from tests.layers.helpers import call_layer

pytestmark = pytest.mark.every_backend
ABLATIONS = [
    {},
    {"num_clusters": 2},
    {"num_clusters": 5, "reduction_ratio": 100},
    {"spatial_gate": False},
    {"guidance": False},
    {"membership_only": True},
    {"fusion_weights": (1 / 3, 1 / 3, 1 / 3)},
    {"residual": False},
    {"normalize": True},
    {"normalize": True, "num_clusters": 5, "membership_only": True},
]


def assert_matches_oracle(layer, x, guide):
    y, details = call_layer(layer, x, guide=guide, return_details=True)
    expected, expected_details = oracle.apply_fanl(layer, x.astype(float), guide.astype(float))
    assert_allclose(y, expected, atol=2e-5)
    assert set(details) == {*expected_details, "sigma"}
    for key, value in expected_details.items():
        assert_allclose(details[key], value, atol=2e-5, err_msg=key)
    return details


@pytest.mark.parametrize("arguments", ABLATIONS, ids=str)
def test_ablation_matches_oracle_and_output_spec(arguments):
    layer, x, guide = FANL(**arguments), draw_normal(2, 7, 7, 8), draw_normal(2, 14, 14, 3, seed=1)
    details = assert_matches_oracle(layer, x, guide)
    symbolic_inputs = [keras.Input(batch_shape=a.shape) for a in (x, guide)]
    _, specs = layer(symbolic_inputs[0], guide=symbolic_inputs[1], return_details=True)
    assert {k: v.shape for k, v in specs.items()} == {k: v.shape for k, v in details.items()}
    assert FANL.from_config(layer.get_config()).get_config() == layer.get_config()


@pytest.mark.parametrize(
    ("sizes", "guide_sizes"),
    [((9,), (20,)), ((3, 3), (7, 7)), ((8, 9), (3, 5)), ((3, 4, 5), (7, 8, 5))],
    ids=str,
)
def test_guide_is_resized_linearly(sizes, guide_sizes):
    assert_matches_oracle(
        FANL(), draw_normal(2, *sizes, 4), draw_normal(2, *guide_sizes, 1, seed=1)
    )


@pytest.mark.parametrize("temperature", [0.001, 50.0])
def test_temperature_is_clipped(temperature):
    layer, x = FANL(), draw_normal(2, 4, 4, 8)
    layer.build(x.shape, x.shape)
    layer.temperature.assign(temperature)
    assert_matches_oracle(layer, x, x)


def test_reloaded_guided_layer_accepts_dynamic_spatial_sizes():
    inputs = keras.Input((None, None, 4))
    layer = FANL()
    model = keras.Model(inputs, layer(inputs[:, ::2, ::2], guide=inputs))
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    for x in draw_normal(2, 8, 8, 4), draw_normal(2, 13, 6, 4), draw_normal(2, 5, 9, 4):
        expected, _ = oracle.apply_fanl(layer, x[:, ::2, ::2], x)
        assert_allclose(loaded.predict_on_batch(x), expected, atol=2e-5)


def test_guide_receives_no_gradient():
    layer, x = FANL(), to_tensor(draw_normal(2, 4, 4, 8))
    layer.build(x.shape, x.shape)
    gradient = jit_if_jax(ops.grad(lambda g: ops.sum(layer(x, guide=g)) + ops.sum(g)))(x + 1)
    assert np.all(to_numpy(gradient) == 1)


def test_dropout_applies_in_training_only():
    layer, x = FANL(), draw_normal(4, 4, 4, 64)
    assert np.array_equal(call_layer(layer, x), call_layer(layer, x, training=False))
    first, second = (call_layer(layer, x, return_details=True, training=True)[1] for _ in range(2))
    for key in "fusion_weights", "channel_attention":
        assert not np.array_equal(first[key], second[key])
    assert layer.dropout.rate == 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_clusters": 1}, "num_clusters=1"),
        ({"reduction_ratio": 0.25}, "reduction_ratio=0.25"),
        ({"fusion_weights": (1, 1, 1)}, "sum to 1"),
        ({"fusion_weights": (1, 0, 0), "membership_only": True}, "must be None"),
    ],
)
def test_init_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        FANL(**arguments)


def test_call_rejects_guide_if_built_without_one():
    layer, x = FANL(), to_tensor(draw_normal(2, 4, 4, 8))
    layer.build(x.shape)
    with pytest.raises(InputError, match="built without a `guide`"):
        layer(x, guide=x)


@given(arrays("float32", (2, 6), elements=st.floats(-1e4, 1e4, width=32)), st.floats(-30, 30))
def test_triple_sums_to_one_with_bounded_hesitation(z, logit):
    sigma = fuzzy.compute_sigma(to_tensor([[logit]]))
    triple = to_numpy(
        fuzzy.compute_triple(fuzzy.compute_membership(to_tensor(z), to_tensor([0, 0.5, 1]), sigma))
    )
    assert_allclose(sum(triple), 1, atol=1e-6)
    assert min(part.min() for part in triple) >= 0
    assert 0.0099 < triple.hesitation.min() <= triple.hesitation.max() < 0.172
