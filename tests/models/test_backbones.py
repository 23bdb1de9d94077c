"""Each backbone family against its source library, with random weights and without a network."""

import json
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import save_file

from keras_fanl import InputError
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL, Resample
from keras_fanl.models.backbone_classifier import apply_preprocessing, build_backbone_classifier
from keras_fanl.models.backbones import applications, open_backbone
from tests.helpers import to_numpy, write_convnext

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)  # Not ImageNet's, so they must be read from the files
SMALL_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def draw_images(size):
    return np.random.default_rng(0).integers(0, 256, (2, size, size, 3)).astype("float32")


def normalize_for_torch(images):
    return torch.tensor((images / 255 - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)


def randomize_vectors(module):
    """Move biases, scales and statistics off their initial values, which hide a wrong mapping."""
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.rand_like(tensor)
    return module.eval()


def compute_features(source, images, weights="pretrained"):
    """Return the backbone's output for pixels in [0, 255], through its preprocessing."""
    backbone, inputs = open_backbone(source, weights), keras.Input(images.shape[1:])
    preprocess = keras.Model(inputs, apply_preprocessing(inputs, backbone.preprocessing))
    model, x = backbone.build_model(images.shape[1:]), preprocess(images / 127.5 - 1)
    outputs = model(keras.tree.map_structure(lambda _: x, model.input))
    return to_numpy(max(keras.tree.flatten(outputs), key=lambda x: x.shape[-1]))


def assert_features_close(actual, expected):
    assert np.std(expected) > 1e-3
    assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    "architecture",
    [
        *("convnext_atto", "resnet18", "efficientnet_b0", "mobilenetv3_large_100"),
        *("densenet121", "cspresnet50", "hgnetv2_b0", "vgg11"),
    ],
)
def test_timm_features_match_timm(architecture):
    reference = randomize_vectors(timm.create_model(architecture, num_classes=0))
    weights = {k: v for k, v in reference.state_dict().items() if "pre_logits" not in k}
    config = {"architecture": architecture, "pretrained_cfg": {"mean": MEAN, "std": STD}}
    Path("config.json").write_text(json.dumps(config))
    save_file(weights, "model.safetensors")
    images = draw_images(64)
    with torch.no_grad():
        expected = reference.forward_features(normalize_for_torch(images)).permute(0, 2, 3, 1)
    assert_features_close(compute_features(".", images), expected.numpy())


@pytest.mark.parametrize(
    ("family", "head", "arguments"),
    [
        ("ViT", "ForImageClassification", {**SMALL_TRANSFORMER, "intermediate_size": 32}),
        ("DeiT", "ForImageClassification", {**SMALL_TRANSFORMER, "intermediate_size": 32}),
        ("Swin", "ForImageClassification", {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}),
        ("Dinov2", "Model", SMALL_TRANSFORMER),
        ("DINOv3ViT", "Model", {**SMALL_TRANSFORMER, "intermediate_size": 32}),
    ],
)
def test_transformer_features_match_transformers(family, head, arguments):
    config = getattr(transformers, f"{family}Config")(image_size=56, patch_size=4, **arguments)
    reference = randomize_vectors(getattr(transformers, family + head)(config))
    reference.save_pretrained(".")
    Path("preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    images, encoder = draw_images(56), reference if head == "Model" else reference.base_model
    with torch.no_grad():
        expected = encoder(normalize_for_torch(images)).last_hidden_state
    assert_features_close(compute_features(".", images), expected.numpy())
    assert open_backbone(".").fit_size(90, 110) == ((56, 56) if head != "Model" else (100, 100))


def test_preset_features_match_keras_hub():
    reference = keras_hub.models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(scale=[0.01, 0.02, 0.03], offset=[-1, 0, 1])
    for part in reference, converter:
        part.save_to_preset("preset")
    images = draw_images(64)
    assert_features_close(
        compute_features("preset", images), to_numpy(reference(converter(images)))
    )


def test_preprocessing_of_every_application_matches_keras():
    constructors = applications.list_applications()
    assert set(constructors) == {n.lower() for n in dir(keras.applications) if n[0].isupper()}
    images, inputs = draw_images(12), keras.Input((12, 12, 3))
    for name, constructor in constructors.items():
        model = keras.Model(inputs, apply_preprocessing(inputs, open_backbone(name).preprocessing))
        expected = sys.modules[constructor.__module__].preprocess_input(images.copy())
        assert_allclose(to_numpy(model(images / 127.5 - 1)), expected, atol=1e-3, err_msg=name)


def test_efficientnet_from_file_matches_keras_with_the_same_download(monkeypatch):
    Path("b0.weights.h5").touch()
    monkeypatch.setattr(keras.Model, "load_weights", lambda *_: None)
    module = sys.modules[keras.applications.EfficientNetB0.__module__]
    monkeypatch.setattr(module.file_utils, "get_file", lambda *_, **__: "b0.weights.h5")
    backbones = (open_backbone("EfficientNetB0", w) for w in ("pretrained", "b0.weights.h5"))
    models = (backbone.build_model((64, 64, 3)) for backbone in backbones)
    outputs = []
    for model in models:
        x = draw_images(64)
        for layer in model.layers[1 : model.layers.index(model.get_layer("stem_conv"))]:
            x = layer(x)
        outputs.append(to_numpy(x))
    assert_features_close(*outputs)


@pytest.mark.parametrize("name", ["Xception"])
def test_classifier_enlarges_images_below_the_backbones_minimum(name):
    model = build_backbone_classifier(open_backbone(name, "random"), (28, 28, 1), 2, None)
    assert model.output_shape == (None, 2)


def test_classifier_freezes_early_stages_and_attends_after_the_others():
    backbone = open_backbone(write_convnext("convnext", widths=(4, 8, 12)))
    model = build_backbone_classifier(backbone, (200, 200, 1), 3, side=96, trainable_stages=2)
    assert [layer.output.shape[1:] for layer in find_layers(model, FANL).values()] == [
        (12, 12, 8),
        (6, 6, 12),
    ]
    assert model.get_layer("descriptors").output.shape == (None, 24)
    assert not model.get_layer("stages_0_blocks_0_mlp_fc1").trainable
    assert model.get_layer("stages_1_blocks_0_mlp_fc1").trainable


def test_own_application_keeps_its_preprocessing_and_is_not_modified():
    own = keras.applications.VGG16(include_top=False, weights=None)
    backbone = open_backbone(own)
    assert backbone.preprocessing == open_backbone("VGG16").preprocessing
    build_backbone_classifier(backbone, (64, 64, 3), 2, None, trainable_stages=1)
    assert all(layer.trainable for layer in own.layers)


@pytest.mark.every_backend
@pytest.mark.parametrize("size", [(7, 20), (30, 5)])
def test_resample_matches_pillow(size):
    images = draw_images(16)[:, :, :13]
    planes = [Image.fromarray(plane) for plane in images[1].transpose(2, 0, 1)]
    expected = np.dstack([plane.resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes])
    assert_allclose(to_numpy(Resample(size)(images))[1], expected, atol=0.2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "must contain config.json and model.safetensors"),
        ({"config.json": '{"architecture": "maxvit"}', "model.safetensors": ""}, "'maxvit'"),
    ],
)
def test_open_backbone_rejects_unusable_directory(files, message):
    for name, content in files.items():
        Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_backbone(".")
