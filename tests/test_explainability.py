from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from scipy import ndimage

import keras_fanl
from keras_fanl import InputError
from keras_fanl.layers import FANL
from tests.helpers import draw_normal, to_numpy
from tests.layers import oracle

pytestmark = pytest.mark.every_backend


class SubclassedModel(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def call(self, inputs):
        return self.body(inputs)


def test_explain_finds_nested_layers_and_leaves_the_model_unchanged():
    inner, outer, inputs = FANL(name="first"), FANL(name="second"), keras.Input((6, 6, 4))
    model = keras.Model(inputs, outer(keras.Sequential([inner], name="body")(inputs), guide=inputs))
    x = draw_normal(3, 6, 6, 4)
    outputs = model.predict_on_batch(x)

    details = keras_fanl.explain(model, x)
    y, first = oracle.apply_fanl(inner, x)
    assert list(details) == ["body/first", "second"]
    for path, expected in ("body/first", first), ("second", oracle.apply_fanl(outer, y, x)[1]):
        for key, value in expected.items():
            assert_allclose(details[path][key], value, atol=2e-5)
    assert_allclose(to_numpy(model(x)), outputs, atol=1e-5)


def test_explain_supports_subclassed_models():
    model, x = SubclassedModel(FANL(name="fanl")), draw_normal(2, 4, 4, 4)
    model(x)
    expected = oracle.apply_fanl(model.body, x)[1]["channel_attention"]
    assert_allclose(keras_fanl.explain(model, x)["fanl"]["channel_attention"], expected, atol=2e-5)


def test_explain_rejects_a_model_without_fanl():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)], name="plain")
    with pytest.raises(InputError, match=r"must contain a FANL layer.*'plain'"):
        keras_fanl.explain(model, draw_normal(1, 2))


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_grad_cam_equals_the_class_activation_map_of_a_linear_head(is_subclassed):
    conv, head = layers.Conv2D(5, 3, name="conv"), layers.Dense(3)
    stack = [keras.Input((8, 8, 2)), conv, layers.GlobalAveragePooling2D(), head]
    model, path = keras.Sequential(stack, name="body"), "conv"
    if is_subclassed:
        model, path = SubclassedModel(model), "body/conv"
    x, classes = draw_normal(2, 8, 8, 2), np.array([2, 0])
    expected = np.einsum("nhwc,cn->nhw", to_numpy(conv(x)), head.kernel.numpy()[:, classes]).clip(0)
    expected /= expected.max((1, 2), keepdims=True)
    assert_allclose(keras_fanl.grad_cam(model, x, classes, path), expected, atol=1e-5)


def build_two_stage_model(rank):
    """Return a model whose head reads both stages, and those of its layers that have weights."""
    conv, pool = (getattr(layers, f"{name}{rank}D") for name in ("Conv", "GlobalAveragePooling"))
    first, second, head = conv(4, 1), conv(3, 2, strides=2), layers.Dense(3)
    inputs = keras.Input((*[4] * rank, 2))
    shallow = first(inputs)
    descriptors = layers.Concatenate()([pool()(shallow), pool()(second(shallow))])
    return keras.Model(inputs, head(descriptors)), first, second, head


@pytest.mark.parametrize(("rank", "multi_label"), [(1, False), (2, False), (2, True), (3, False)])
def test_default_heatmap_equals_exact_replacement_in_a_linear_model(rank, multi_label):
    model, first, second, head = build_two_stage_model(rank)
    x, axes = draw_normal(1, *[4] * rank, 2), tuple(range(1, rank + 1))
    weights = [0, 1, 0] if multi_label else [-0.5, 1, -0.5]

    def compute_score(shallow, deep=None):
        deep = to_numpy(second(shallow)) if deep is None else deep
        return np.hstack([shallow.mean(axes), deep.mean(axes)])[0] @ head.kernel.numpy() @ weights

    def replace_positions(features, score):
        drops = np.zeros(features.shape[1:-1])
        for position in np.ndindex(drops.shape):
            replaced = features.copy()
            replaced[0][position] = features.mean(axes)[0]
            drops[position] = max(score(features) - score(replaced), 0)
        drops = ndimage.zoom(drops, 4 / len(drops), order=1, mode="nearest", grid_mode=True)
        return drops / drops.max()

    shallow = to_numpy(first(x))
    expected = replace_positions(shallow, compute_score)
    expected += replace_positions(to_numpy(second(shallow)), partial(compute_score, shallow))
    (actual,) = keras_fanl.grad_cam(model, x, [1], multi_label=multi_label)
    assert_allclose(actual, expected / expected.max(), atol=1e-3)


@pytest.mark.parametrize("has_fanl", [False, True])
def test_transformer_heatmap_is_on_the_patch_grid(has_fanl):
    from keras_hub.models import DINOV2Backbone

    backbone = DINOV2Backbone(4, 1, 8, 2, 8, num_register_tokens=2, image_shape=(12, 12, 3))
    backbone = keras_fanl.insert_attention(backbone) if has_fanl else backbone
    inputs = keras.Input((12, 12, 3))
    model = keras.Model(inputs, layers.Dense(2)(backbone({"images": inputs})[:, 0]))
    images = np.zeros((2, 12, 12, 3), "float32")
    images[:, 4:8, 8:] = 5 * draw_normal(4, 4, 3)
    for weight in model.weights:  # Equal patches then have equal tokens.
        if "position" in weight.path:
            weight.assign(np.zeros(weight.shape))
    signed_map = np.subtract(*keras_fanl.grad_cam(model, images, [0, 1]))
    assert signed_map.shape == (3, 3)
    assert np.argwhere(np.abs(signed_map - signed_map[0, 0]) > 1e-3).tolist() == [[1, 2]]


def test_grad_cam_rejects_invalid_arguments():
    model, x = build_two_stage_model(2)[0], draw_normal(1, 4, 4, 2)
    with pytest.raises(InputError, match=r"classes=\[3\]"):
        keras_fanl.grad_cam(model, x, [3])
    with pytest.raises(InputError, match="layer='absent'"):
        keras_fanl.grad_cam(model, x, [0], "absent")
    with pytest.raises(InputError, match="must have a feature map"):
        keras_fanl.grad_cam(keras.Sequential([layers.Flatten(), layers.Dense(2)]), x, [0])
