import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

from keras_fanl.graph.cloning import clone_with_weights
from keras_fanl.graph.rewriting import flatten_graph, install_call_hooks
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from tests.helpers import draw_normal, to_numpy

pytestmark = pytest.mark.every_backend


def make_nested_model():
    normalization = layers.Normalization(name="scale")
    normalization.adapt(50 + 10 * draw_normal(16, 4, 4, 3))
    inner = keras.Sequential([normalization, layers.Conv2D(4, 1, name="conv")], name="inner")
    inputs = keras.Input((4, 4, 3))
    return keras.Model(inputs, inner(inputs) + 1)


def test_clone_with_weights_keeps_adapted_statistics():
    model, images = make_nested_model(), 50 + 10 * draw_normal(2, 4, 4, 3)
    clone = clone_with_weights(model)
    assert_allclose(to_numpy(clone(images)), to_numpy(model(images)), atol=1e-6)
    assert not set(map(id, clone.weights)) & set(map(id, model.weights))


def test_flatten_graph_inlines_nested_models():
    model, images = make_nested_model(), draw_normal(2, 4, 4, 3)
    flat = flatten_graph(model)
    assert list(find_layers(flat, layers.Conv2D)) == ["conv"]
    assert np.array_equal(to_numpy(flat(images)), to_numpy(model(images)))


def test_install_call_hooks_leaves_the_original_model_unchanged():
    model, images = make_nested_model(), draw_normal(2, 4, 4, 3)
    expected, conv = to_numpy(model(images)), find_layers(model, layers.Conv2D)["inner/conv"]
    hooked = install_call_hooks(model, {id(conv): lambda layer, x: 2 * layer(x)})
    assert_allclose(to_numpy(hooked(images)), 2 * expected - 1, atol=1e-5)
    assert np.array_equal(to_numpy(model(images)), expected)


def test_find_layers_enters_composite_layers_on_request():
    model = keras.Sequential([keras.Input((4, 4, 8)), FANL(name="fanl")])
    assert find_layers(model, layers.Dropout) == {}
    assert list(find_layers(model, layers.Dropout, sublayers=True)) == ["fanl/dropout"]
