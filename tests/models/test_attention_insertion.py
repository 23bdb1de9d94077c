import re

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError, insert_attention
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import CBAM, FANL, Blend
from tests.helpers import draw_normal, run_python, to_numpy

RELOAD_SCRIPT = """
import keras, keras_fanl, numpy as np
np.save("y.npy", keras.saving.load_model("model.keras").predict(np.load("x.npy"))["mask"])
"""


def build_unet():
    inputs = keras.Input((None, None, 1), name="scan")
    skip = layers.Conv2D(64, 3, padding="same", activation="relu", name="skip")(inputs)
    deep = layers.Conv2D(64, 3, padding="same", name="deep")(layers.MaxPool2D()(skip))
    merged = layers.Concatenate()([layers.UpSampling2D()(deep), skip])
    mask = layers.Conv2D(1, 1, activation="sigmoid", name="mask")(merged)
    return keras.Model(inputs, {"mask": mask, "mean": keras.ops.mean(deep, (1, 2))})


def build_nested_model():
    convolutions = [layers.Conv2D(64, 3, 2, padding="same", name=name) for name in "ab"]
    inner = keras.Sequential([keras.Input((16, 16, 1)), *convolutions], name="inner")
    head = [layers.Lambda(lambda x: x * 2), layers.GlobalAveragePooling2D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((16, 16, 1)), inner, *head])


def compute_flat_outputs(model, x):
    return np.hstack([y.ravel() for y in keras.tree.flatten(to_numpy(model(x)))])


@pytest.mark.parametrize(
    ("build_model", "expected_names"),
    [
        (build_unet, ["skip_fanl", "deep_fanl"]),
        (build_nested_model, ["inner/a_fanl", "inner/b_fanl"]),
    ],
)
def test_insertion_is_identity_at_each_stage_end(build_model, expected_names):
    model, x = build_model(), draw_normal(4, 16, 16, 1)
    result = insert_attention(model)
    assert list(find_layers(result, FANL)) == list(keras_fanl.explain(result, x)) == expected_names
    assert [layer.guided for layer in find_layers(result, FANL).values()] == [False, True]
    assert np.array_equal(compute_flat_outputs(result, x), compute_flat_outputs(model, x))


@pytest.mark.parametrize("build_model", [build_unet, build_nested_model])
def test_training_updates_every_weight_of_the_copy_only(build_model):
    model, x = build_model(), draw_normal(4, 16, 16, 1)
    original_outputs, result = compute_flat_outputs(model, x), insert_attention(model)
    result.compile(keras.optimizers.Adam(0.01, epsilon=1e-20), "mse", run_eagerly=True)
    initial_values = {weight.path: weight.numpy() for weight in result.trainable_weights}
    targets = keras.tree.map_structure(np.zeros_like, to_numpy(model(x)))
    for _ in range(2):
        result.train_on_batch(x, targets)
    for weight in result.trainable_weights:
        assert np.any(weight.numpy() != initial_values[weight.path]), weight.path
    assert np.array_equal(compute_flat_outputs(model, x), original_outputs)


def test_explicit_padding_does_not_end_a_stage():
    model = keras.Sequential([keras.Input((8, 8, 1))])
    for name, strides in ("a", 1), ("b", 1), ("c", 2), ("d", 1):
        model.add(layers.ZeroPadding2D())
        model.add(layers.Conv2D(4, 3, strides, name=name))
    assert list(find_layers(insert_attention(model), FANL)) == ["b_fanl", "d_fanl"]


@pytest.mark.every_backend
def test_narrow_layer_has_an_active_relu_unit_for_every_input():
    model = keras.Sequential([keras.Input((4, 4, 8)), layers.ReLU(name="features")])
    (layer,) = find_layers(insert_attention(model, "features"), FANL).values()
    assert np.all(to_numpy(layer.sigma_hidden(draw_normal(200, 8))).max(axis=1) > 0)


@pytest.mark.parametrize(
    "after", ["b", ["inner/b"], "*/b", "[b-c]", re.compile("/b$"), lambda layer: layer.name == "b"]
)
def test_after_accepts_names_patterns_and_predicates(after):
    result = insert_attention(build_nested_model(), after, "cbam")
    assert list(find_layers(result, CBAM)) == ["inner/b_cbam"]


def test_insertion_rejects_pattern_without_match():
    with pytest.raises(InputError, match="after='c'"):
        insert_attention(build_nested_model(), "c")


def test_insertion_rejects_layer_without_feature_map():
    with pytest.raises(InputError, match="single feature map"):
        insert_attention(build_nested_model(), "dense*")


def test_insertion_rejects_unbuilt_model():
    with pytest.raises(InputError, match="built Functional"):
        insert_attention(keras.Sequential([layers.Dense(2)]))


@pytest.mark.parametrize(
    ("name", "expected_sizes"),
    [
        ("ResNet50", [32, 16, 8, 4, 2]),
        ("EfficientNetB0", [32, 16, 8, 4, 2]),
        ("MobileNetV3Small", [32, 16, 8, 4, 2]),
        ("DenseNet121", [32, 16, 8, 4, 2]),
        ("ConvNeXtTiny", [16, 8, 4, 2]),
    ],
)
def test_insertion_into_keras_application_is_identity_at_each_stage_end(name, expected_sizes):
    build_model = getattr(keras.applications, name)
    model = build_model(include_top=False, weights=None, input_shape=(64, 64, 3))
    result, x = insert_attention(model), draw_normal(2, 64, 64, 3) * 50 + 128
    assert [layer.output.shape[1] for layer in find_layers(result, FANL).values()] == expected_sizes
    assert np.array_equal(compute_flat_outputs(result, x), compute_flat_outputs(model, x))


def test_saved_result_loads_on_another_backend():
    result, x = insert_attention(build_unet()), draw_normal(2, 12, 12, 1)
    for layer in find_layers(result, Blend).values():
        layer.coefficient.assign(np.ones(64))
    result.save("model.keras")
    np.save("x.npy", x)
    run_python("-c", RELOAD_SCRIPT, backend="jax")
    assert_allclose(np.load("y.npy"), to_numpy(result(x))["mask"], atol=1e-5)


@pytest.mark.parametrize(("arguments", "expected"), [({}, True), ({"normalize": False}, False)])
def test_fanl_is_normalized_unless_overridden(arguments, expected):
    (layer,) = find_layers(insert_attention(build_nested_model(), "b", **arguments), FANL).values()
    assert layer.normalize is expected


@pytest.mark.every_backend
def test_copy_keeps_normalization_statistics_quantization_and_frozen_layers():
    x, normalization = 100 + 20 * draw_normal(4, 6, 6, 3), layers.Normalization()
    normalization.adapt(x)
    model_layers = [normalization, layers.Conv2D(8, 3, name="conv"), layers.Dense(8, name="dense")]
    model = keras.Sequential([keras.Input((6, 6, 3)), *model_layers])
    model.get_layer("dense").quantize("int8")
    model.get_layer("conv").trainable = False
    result = insert_attention(model, "dense")
    assert np.array_equal(compute_flat_outputs(result, x), compute_flat_outputs(model, x))
    assert result.get_layer("dense").quantization_mode == "int8"
    assert not result.get_layer("conv").trainable_weights
    assert result.get_layer("dense_fanl").trainable_weights
