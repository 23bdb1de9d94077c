from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from keras_hub import models
from keras_hub.layers import ImageConverter
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError, insert_attention
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL, Blend
from tests.helpers import draw_normal, run_python, to_numpy

SHAPE = (32, 32, 3)
RELOAD_SCRIPT = """
import keras, keras_fanl, numpy as np
np.save("y.npy", keras.saving.load_model("model.keras").predict(np.load("x.npy")))
"""


def build_resnet():
    return models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block", False, SHAPE)


def build_efficientnet():
    stackwise = {
        "kernel_sizes": [3, 3],
        "num_repeats": [1, 1],
        "input_filters": [8, 8],
        "output_filters": [8, 16],
        "expansion_ratios": [2, 2],
        "squeeze_and_excite_ratios": [0, 0.25],
        "strides": [1, 2],
        "block_types": ["fused", "unfused"],
        "width_coefficients": [1.0, 1.0],
        "depth_coefficients": [1.0, 1.0],
        "force_input_filters": [0, 0],
        "nores_option": [False, False],
    }
    arguments = {f"stackwise_{name}": value for name, value in stackwise.items()}
    return models.EfficientNetBackbone(**arguments, num_features=16, input_shape=SHAPE)


def build_vit(num_layers=2, image_shape=SHAPE):
    return models.ViTBackbone(image_shape, 8, num_layers, 2, 8, 8, use_patch_bias=False)


def build_dinov2(num_layers=2, image_shape=SHAPE):
    arguments = {"image_shape": image_shape, "position_embedding_shape": (48, 48)}
    return models.DINOV2Backbone(8, num_layers, 8, 2, 8, num_register_tokens=2, **arguments)


def build_hgnetv2():
    return models.HGNetV2Backbone(
        depths=[1, 1],
        embedding_size=8,
        hidden_sizes=[8, 16],
        stem_channels=[3, 8, 8],
        hidden_act="relu",
        use_learnable_affine_block=False,
        stackwise_stage_filters=[[8, 8, 8, 1, 1, 3], [8, 8, 16, 1, 1, 3]],
        apply_downsample=[False, True],
        use_lightweight_conv_block=[False, False],
        image_shape=SHAPE,
    )


def run_backbone(backbone, images, model=None):
    """Call `model`, or `backbone` itself, with `images` in the structure of `backbone.input`."""
    return (model or backbone)(keras.tree.map_structure(lambda _: images, backbone.input))


def get_map_shapes(model):
    return [layer.output.shape[1:-1] for layer in find_layers(model, FANL).values()]


def enable_attention(model):
    for blend in find_layers(model, Blend).values():
        blend.coefficient.assign(np.ones(blend.coefficient.shape))


@pytest.mark.parametrize(
    ("build_backbone", "expected_shapes"),
    [
        (build_resnet, [(16, 16), (8, 8), (4, 4)]),
        (build_efficientnet, [(16, 16), (8, 8)]),
        pytest.param(build_vit, [(4, 4)] * 2, marks=pytest.mark.every_backend),
        (build_dinov2, [(4, 4)] * 2),
    ],
)
def test_insertion_is_identity_then_trains_saves_and_reloads(build_backbone, expected_shapes):
    backbone, images = build_backbone(), draw_normal(4, *SHAPE)
    expected = to_numpy(run_backbone(backbone, images))
    result = insert_attention(backbone)
    assert get_map_shapes(result) == expected_shapes
    assert_allclose(to_numpy(run_backbone(result, images)), expected, atol=1e-5, rtol=0)

    inputs = keras.Input(SHAPE)
    features = run_backbone(result, inputs)
    pooled = features[:, 0] if features.ndim == 3 else layers.GlobalAveragePooling2D()(features)
    model = keras.Model(inputs, layers.Dense(1)(pooled))
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    model.train_on_batch(images, draw_normal(4, 1))
    assert all(np.any(blend.coefficient.numpy()) for blend in find_layers(model, Blend).values())
    assert np.array_equal(to_numpy(run_backbone(backbone, images)), expected)

    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert np.array_equal(to_numpy(loaded(images)), to_numpy(model(images)))
    assert len(keras_fanl.explain(loaded, images)) == len(expected_shapes)


@pytest.mark.parametrize(
    ("build_backbone", "expected_shapes"),
    [
        (lambda: models.DeiTBackbone(SHAPE, 8, 1, 2, 8, 8), [(4, 4)]),
        (lambda: models.DINOV3Backbone(8, 2, 8, 2, 8, image_shape=SHAPE), [(4, 4)] * 2),
        (
            lambda: models.SwinTransformerBackbone(
                image_shape=SHAPE, embed_dim=4, depths=(1, 1), num_heads=(1, 1), window_size=2
            ),
            [(8, 8), (4, 4)],
        ),
        (build_hgnetv2, [(8, 8), (4, 4)]),
    ],
    ids=["deit", "dinov3", "swin", "hgnetv2"],
)
def test_insertion_into_other_backbones_is_identity(build_backbone, expected_shapes):
    backbone, images = build_backbone(), draw_normal(2, *SHAPE)
    result = insert_attention(backbone)
    assert get_map_shapes(result) == expected_shapes
    actual, expected = to_numpy([run_backbone(model, images) for model in (result, backbone)])
    keras.tree.map_structure(partial(assert_allclose, atol=1e-5), actual, expected)


@pytest.mark.parametrize(
    ("build_backbone", "after", "grid", "prefix_count"),
    [(build_vit, "vit_encoder", (2, 4), 1), (build_dinov2, "layernorm", (3, 3), 3)],
)
def test_attention_sees_patch_grid_and_skips_other_tokens(
    build_backbone, after, grid, prefix_count
):
    shape = (8 * grid[0], 8 * grid[1], 3)
    backbone, images = build_backbone(1, shape), draw_normal(2, *shape)
    result = insert_attention(backbone, after)
    enable_attention(result)
    before, actual = to_numpy([run_backbone(model, images) for model in (backbone, result)])
    (layer,) = find_layers(result, FANL).values()
    expected_patches = to_numpy(layer(before[:, prefix_count:].reshape(2, *grid, 8)))
    assert np.array_equal(actual[:, :prefix_count], before[:, :prefix_count])
    assert_allclose(actual[:, prefix_count:], expected_patches.reshape(2, -1, 8), atol=1e-5)


def test_default_precedes_last_block_of_each_quarter():
    names = list(find_layers(insert_attention(build_dinov2(num_layers=8)), FANL))
    assert names == [f"layers_{index}_fanl" for index in (0, 2, 4, 6)]


def test_insertion_enters_frozen_backbone_nested_in_custom_model():
    backbone, inputs, images = build_vit(num_layers=1), keras.Input(SHAPE), draw_normal(2, *SHAPE)
    backbone.trainable = False
    model = keras.Model(inputs, layers.Dense(2, trainable=False)(backbone(inputs)[:, 0]))
    result = insert_attention(model, "*/vit_encoder/dropout")
    assert_allclose(to_numpy(result(images)), to_numpy(model(images)), atol=1e-5)
    result.save("model.keras")
    for copy in result, keras.saving.load_model("model.keras"):
        new_layers = find_layers(copy, (FANL, Blend)).values()
        expected = {id(weight) for layer in new_layers for weight in layer.trainable_weights}
        assert set(map(id, copy.trainable_weights)) == expected != set()


@pytest.mark.parametrize(
    "modify", [lambda b: b.quantize("int8"), lambda b: b.enable_lora(2)], ids=["int8", "lora"]
)
def test_backbone_keeps_quantization_and_lora(modify):
    backbone, images = build_vit(num_layers=1), draw_normal(2, *SHAPE)
    modify(backbone)
    for weight in backbone.trainable_weights:
        weight.assign(weight + 0.1)
    result = insert_attention(backbone)
    assert_allclose(to_numpy(result(images)), to_numpy(backbone(images)), atol=1e-5)


@pytest.mark.usefixtures("eager_execution")
def test_task_keeps_its_class_head_and_preprocessor():
    preprocessor = models.ViTImageClassifierPreprocessor(ImageConverter(SHAPE[:2], scale=1 / 255))
    task = models.ViTImageClassifier(build_vit(num_layers=1), 3, preprocessor)
    result, images = insert_attention(task), 128 + 50 * draw_normal(2, 40, 40, 3)
    assert type(result) is models.ViTImageClassifier
    assert get_map_shapes(result) == [(4, 4)]
    assert_allclose(result.predict(images, verbose=0), task.predict(images, verbose=0), atol=1e-5)

    callback = keras_fanl.callbacks.FANLTensorBoard("logs", images)
    result.fit(images, np.array([0, 1]), callbacks=[callback], verbose=0)
    enable_attention(result)
    result.save("model.keras")
    np.save("x.npy", images)
    run_python("-c", RELOAD_SCRIPT, backend="jax")
    assert_allclose(np.load("y.npy"), result.predict(images, verbose=0), atol=1e-4)


def test_insertion_rejects_layer_in_head_of_task():
    task = models.ImageClassifier(build_resnet(), 2)
    with pytest.raises(InputError, match="after='pooler'"):
        insert_attention(task, "pooler")


def test_insertion_rejects_layer_that_cannot_be_copied():
    backbone = build_vit(num_layers=1)
    with pytest.raises(InputError, match="vit_patching_and_embedding"):
        insert_attention(keras.Model(backbone.input, backbone.output[:, 0]))
