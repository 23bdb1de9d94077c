import os
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose
from skimage import data

import keras_fanl
from keras_fanl import datasets
from keras_fanl.training import RECIPES, Config
from keras_fanl.training.layer_rates import TRANSFORMER_RATE_RANGE, compute_rate_multipliers
from keras_fanl.training.model_factory import build_network
from keras_fanl_runtime import Predictor
from keras_fanl_runtime.filesystem import read_json
from tests.helpers import (
    make_dataset,
    make_split,
    run_python,
    train_minimal,
    write_convnext,
    write_image,
    write_npz,
)


def build_dinov2():
    shapes = {"image_shape": (32, 32, 3), "position_embedding_shape": (48, 48)}
    return keras_hub.models.DINOV2Backbone(8, 2, 8, 2, 8, **shapes)


@pytest.mark.parametrize("family", ["convnext", "dinov2"])
def test_backbone_run_supports_evaluate_explain_and_export(family):
    dataset = make_dataset((40, 40))
    backbone = write_convnext("convnext") if family == "convnext" else build_dinov2()
    settings = {"backbone": backbone, "attention": "fanl", "trainable_stages": 1}
    run = train_minimal(dataset, **settings)
    assert keras_fanl.evaluate(run, dataset, quick=True)["metrics"]["accuracy"] > 0.6
    images = dataset.split("test").images[:2]
    assert len(keras_fanl.explain(run.model, images)) == 1
    exported = Predictor(keras_fanl.export(run)).predict(images)
    assert_allclose(exported["logits"], run.predict(images)["logits"], atol=1e-3)
    assert train_minimal(dataset, resume=True, **settings).record == read_json(
        run.path / "run.json"
    )


def test_resumed_backbone_run_equals_uninterrupted_run():
    class Interruption(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    dataset, settings = (
        make_dataset((64, 64)),
        {"backbone": write_convnext("convnext"), "epochs": 2},
    )
    expected = train_minimal(dataset, "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train_minimal(dataset, callbacks=[Interruption()], **settings)
    resumed = train_minimal(dataset, resume=True, **settings | {"backbone": "auto"})
    for pair in zip(resumed.network.get_weights(), expected.network.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    tuned = train_minimal(dataset, "tuned", from_run=resumed.path, attention="fanl")
    assert tuned.record["plan"]["recipe"]["name"] == "default-backbone"


def test_backbone_trains_on_two_devices():
    write_npz("own.npz", (65, 40, 33), (32, 32, 3))
    options = ["--backbone", write_convnext("convnext"), "--epochs=1", "--devices=cpu:2"]
    run_python("-m", "keras_fanl_cli", "train", "own.npz", "--out=run", *options)
    assert read_json(Path("run/run.json"))["devices"] == 2
    assert read_json(Path("run/metrics.json"))["test"]["accuracy"] > 0.6


def test_transformer_rates_increase_with_depth_and_stay_below_new_layers():
    config = Config.resolve(None, backbone=build_dinov2(), trainable_stages=1)
    network = build_network(config, make_dataset())
    multipliers = np.array(compute_rate_multipliers(network, config.recipe))
    is_new = ["fanl" in v.path or "logits" in v.path for v in network.trainable_variables]
    assert (multipliers == 1).tolist() == is_new
    expected = np.multiply(TRANSFORMER_RATE_RANGE, RECIPES["default-backbone"].backbone_rate)
    assert_allclose(multipliers[multipliers < 1][[0, -1]], expected)


@pytest.mark.usefixtures("eager_execution")
def test_fine_tuning_adapts_run_to_other_classes_and_input_shape(trained_run):
    splits = [make_split(count, count, (20, 20)) for count in (65, 40)]
    binary_splits = [(images, labels > 0) for images, labels in splits]
    dataset = datasets.from_arrays(*binary_splits, class_names=["dark", "light"])
    run = keras_fanl.train(dataset, "out", from_run=trained_run.path, epochs=1, learning_rate=1e-6)
    assert (run.input_shape, run.class_names) == ((12, 12, 1), ["dark", "light"])
    kernels = (r.model.get_layer("block3").kernel.numpy() for r in (run, trained_run))
    assert_allclose(*kernels, atol=1e-4)
    assert keras_fanl.evaluate(run, dataset, quick=True)["metrics"]["images"] == 40


@pytest.mark.skipif("FANL_DOWNLOAD" not in os.environ, reason="FANL_DOWNLOAD is not set")
def test_default_fine_tunes_a_downloaded_checkpoint(monkeypatch):
    rng = np.random.default_rng(0)
    for texture in "brick", "grass", "gravel":
        for index, (top, left) in enumerate(rng.integers(0, 448, (40, 2))):
            crop = getattr(data, texture)()[top : top + 64, left : left + 64]
            write_image(f"textures/{texture}/{index}.png", crop)
    for name in "HF_HUB_OFFLINE", "HF_HUB_CACHE":
        monkeypatch.delenv(name)
    run_python("-m", "keras_fanl_cli", "train", "textures", "--out", "run", "--epochs", "1")
    assert Config.resolve("run/config.toml").backbone == "timm/convnext_atto.d2_in1k"
    assert read_json(Path("run/metrics.json"))["test"]["accuracy"] > 0.9
