"""Padded positions affect no other position, and the mask reaches the following layers."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from keras_fanl import InputError
from keras_fanl.layers import FANL, Blend, CoordinateAttention, PlainGates
from keras_fanl.layers._masking import resize_masked_map
from tests.helpers import draw_normal, to_numpy, to_tensor
from tests.layers.helpers import call_layer, compute_gradients

pytestmark = pytest.mark.every_backend


def pad_samples(samples, regions, spatial_shape, fill_value=np.nan):
    """Return a batch with each sample at its region, and the batch's mask."""
    batch = np.full((len(samples), *spatial_shape, samples[0].shape[-1]), fill_value, "float32")
    mask = np.zeros(batch.shape[:-1], bool)
    for index, (sample, region) in enumerate(zip(samples, regions, strict=True)):
        batch[index][region], mask[index][region] = sample, True
    return batch, mask


def assert_equal_outputs(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("spatial_shape", "regions"),
    [((12,), [np.s_[:7], np.s_[5:]]), ((5, 6), [np.s_[:3, :4], np.s_[1:4, 2:]])],
    ids=["sequence", "image"],
)
def test_padded_batch_matches_unpadded_samples(make_layer, spatial_shape, regions):
    # The offset makes most maxima negative, so that zeros at masked positions would change them.
    samples = draw_normal(2, *np.empty(spatial_shape)[regions[0]].shape, 8) * 0.3 - 0.5
    (batch, mask), layer = pad_samples(samples, regions, spatial_shape), make_layer()
    expected, _ = pad_samples(call_layer(layer, samples), regions, spatial_shape, fill_value=0)
    assert_equal_outputs(call_layer(layer, batch, mask=mask), expected)


def test_mask_applies_to_spatial_axes_of_channels_first_input(make_layer):
    layer, x = make_layer(data_format="channels_first"), draw_normal(2, 8, 12)
    y = call_layer(layer, x, mask=np.tile(np.arange(12) < 7, (2, 1)))
    assert_equal_outputs(y[..., :7], call_layer(layer, x[..., :7]))


def test_mask_propagates_through_compiled_model(make_layer):
    inputs = keras.Input((None, 8))
    outputs = make_layer()(keras.layers.Masking(9.0)(inputs))
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(outputs))
    samples = draw_normal(2, 7, 8)
    batch, _ = pad_samples(samples, [np.s_[:7], np.s_[5:]], (12,), fill_value=9)
    assert_equal_outputs(model.predict_on_batch(batch), call_layer(model, samples))


def test_fully_masked_sample_has_zero_output_and_finite_gradient(make_layer):
    batch, mask = pad_samples(draw_normal(2, 7, 8), [np.s_[:7], np.s_[5:]], (12,))
    layer, mask[1] = make_layer(), False
    assert not call_layer(layer, batch, mask=mask)[1].any()
    gradients = compute_gradients(layer, batch, mask=ops.convert_to_tensor(mask), training=True)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_array_equal(gradients[0].any(axis=-1), mask)


@pytest.mark.parametrize("make_layer", [CoordinateAttention, lambda: FANL(normalize=True)])
def test_padding_does_not_affect_moving_statistics(make_layer):
    samples, weights = draw_normal(4, 7, 8), []
    batch, mask = pad_samples(samples, [np.s_[:7]] * 4, (12,))
    for x, x_mask in (samples, None), (batch, mask):
        keras.utils.set_random_seed(0)
        layer = make_layer()
        call_layer(layer, x, mask=x_mask, training=True)
        weights.append(np.concatenate([weight.ravel() for weight in layer.get_weights()]))
    assert_equal_outputs(*weights)


@pytest.mark.parametrize("layer_class", [FANL, PlainGates])
def test_padded_guide_matches_unpadded_guide(layer_class):
    inputs = [keras.Input((None, 8)), keras.Input((None, 3))]
    x, guide = (keras.layers.Masking(9.0)(tensor) for tensor in inputs)
    y, _ = layer_class()(x, guide=guide, return_details=True)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(Blend()([y, y])))
    model.save("model.keras")
    samples, guides = (
        [draw_normal(7, 8), draw_normal(4, 8)],
        [draw_normal(13, 3), draw_normal(3, 3)],
    )
    batch, _ = pad_samples(samples, [np.s_[:7], np.s_[8:]], (12,), fill_value=9)
    guide_batch, _ = pad_samples(guides, [np.s_[:13], np.s_[17:]], (20,), fill_value=9)
    outputs = keras.saving.load_model("model.keras").predict_on_batch([batch, guide_batch])
    for actual, sample, guide in zip(outputs, samples, guides, strict=True):
        assert_equal_outputs(actual, call_layer(model, [sample[None], guide[None]])[0])


def test_input_mask_applies_to_unmasked_guide():
    layer, x, guide = FANL(), draw_normal(2, 12, 8), draw_normal(2, 12, 3, seed=1)
    y = call_layer(layer, x, guide=guide, mask=np.tile(np.arange(12) < 7, (2, 1)))
    assert_equal_outputs(y[:, :7], call_layer(layer, x[:, :7], guide=guide[:, :7]))


@given(st.integers(1, 6), st.integers(1, 9), st.integers(1, 8), st.integers(1, 4))
def test_resize_masked_map_matches_scipy_zoom(height, width, target_height, target_width):
    sample = draw_normal(height, width, 1)
    values, source_mask = pad_samples([sample], [np.s_[:height, -width:]], (6, 9), fill_value=0)
    region, target_mask = np.s_[0, -target_height:, :target_width], np.zeros((1, 8, 4), bool)
    target_mask[region] = True
    masks = (ops.convert_to_tensor(mask[..., None]) for mask in (source_mask, target_mask))
    resized = to_numpy(resize_masked_map(to_tensor(values[..., 0]), *masks))
    zoom = target_height / height, target_width / width
    expected = ndimage.zoom(sample[..., 0], zoom, order=1, mode="nearest", grid_mode=True)
    assert_allclose(resized[region], expected, atol=1e-5)


def test_mask_of_leading_axes_is_broadcast():
    layer, frames = FANL(), draw_normal(2, 5, 3, 4, 8)
    y = call_layer(layer, frames, mask=np.tile(np.arange(5) < 3, (2, 1)))
    assert_equal_outputs(y[:, :3], call_layer(layer, frames[:, :3]))


@pytest.mark.parametrize("mask_shape", [(2, 11), (3, 12), (2, 12, 8)], ids=str)
def test_call_rejects_mask_of_other_shape(mask_shape):
    with pytest.raises(InputError, match=r"mask\.shape="):
        FANL()(draw_normal(2, 12, 8), mask=np.ones(mask_shape, bool))
