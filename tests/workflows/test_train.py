import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_fanl
from keras_fanl import InputError, datasets
from keras_fanl.training import RECIPES
from keras_fanl.training.recipes import resolve_plan
from keras_fanl.training.sampler import BatchSampler
from keras_fanl_runtime.outputs import write_output_text
from tests.helpers import (
    CLASS_NAMES,
    make_dataset,
    make_split,
    run_eagerly,
    train_minimal,
    write_npz,
)

SMALL_WIDTHS = (4, 4, 8, 8, 8)


def build_normalizing_network(config, dataset):
    """Return a network that, like EfficientNet, depends on an adapted `Normalization` layer."""
    normalization = keras.layers.Normalization()
    normalization.adapt(dataset.split("train").images / 127.5 - 1)
    x = inputs = keras.Input(dataset.input_shape)
    for layer in normalization, keras.layers.Conv2D(8, 3), keras.layers.GlobalAveragePooling2D():
        x = layer(x)
    return keras.Model(inputs, keras.layers.Dense(3, name="logits")(x))


@pytest.mark.every_backend
def test_train_writes_a_complete_run_directory(trained_run, data_file):
    record, metrics = (
        json.loads((trained_run.path / name).read_text()) for name in ("run.json", "metrics.json")
    )
    assert (record["format_version"], record["seed"]) == (2, 0)
    assert record["class_names"] == CLASS_NAMES
    assert record["data"]["sha256"] == datasets.load(data_file).sha256
    assert record["versions"]["keras"] == keras.__version__
    assert metrics["test"]["images"] == 300
    assert metrics["test"]["accuracy"] > 0.8

    images, labels = datasets.load(data_file).split("test")
    outputs = keras.saving.load_model(trained_run.path / "model.keras").predict_on_batch(images)
    assert np.mean(outputs["probabilities"].argmax(1) == labels) > 0.8
    predicted = trained_run.predict(images)["logits"].argmax(1)  # With flips, unlike `outputs`
    assert np.mean(predicted == labels) == metrics["test"]["accuracy"]

    logs = EventAccumulator(str(trained_run.path / "logs")).Reload()
    layer_tags = {f"fanl5/{k}" for k in ("alpha", "beta", "gamma", "sigma", "center3", "pi")}
    assert {"loss/train", "accuracy/val", "learning_rate", *layer_tags} <= set(
        logs.Tags()["scalars"]
    )
    assert "val/confusion_matrix" in logs.Tags()["images"]
    for tag in "loss/val", "fanl5/alpha":
        assert [event.step for event in logs.Scalars(tag)] == [1, 2, 3, 4]


def test_default_recipe_keeps_every_channel_gate_input_dependent(trained_run, data_file):
    details = keras_fanl.explain(trained_run.network, datasets.load(data_file).split("val").images)
    deviations = [layer["channel_attention"].std(axis=0).mean() for layer in details.values()]
    assert len(deviations) == 5
    assert min(deviations) > 0.01  # A constant gate stays below 0.002.


@pytest.mark.usefixtures("eager_execution")
def test_saved_config_reproduces_the_weights():
    write_npz("own.npz", (65, 40, 33))
    expected = train_minimal("own.npz", "a", seed=1, widths=SMALL_WIDTHS).model.get_weights()
    repeated, reseeded = (
        keras_fanl.train(None, name, config="a/config.toml", **settings).model.get_weights()
        for name, settings in (("b", {}), ("c", {"seed": 2}))
    )
    assert all(map(np.array_equal, expected, repeated, strict=True))
    assert not all(map(np.array_equal, expected, reseeded, strict=True))


@pytest.mark.every_backend
def test_callbacks_see_the_network_and_can_stop_training(monkeypatch):
    class Observer(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            predicted = self.model.predict_on_batch(images / 127.5 - 1).argmax(1)
            assert np.mean(predicted == labels) == pytest.approx(logs["val_accuracy"])
            self.model.stop_training = epoch == 1

    monkeypatch.setattr("keras_fanl.workflows.train.build_network", build_normalizing_network)
    dataset, history = make_dataset(), keras.callbacks.History()
    images, labels = dataset.split("val")
    checkpoint = keras.callbacks.ModelCheckpoint("network.keras")
    run = train_minimal(dataset, epochs=5, callbacks=[Observer(), history, checkpoint])
    assert history.epoch == [0, 1]
    assert {"loss", "val_loss", "learning_rate"} <= set(history.history)
    expected = keras.saving.load_model("network.keras").predict_on_batch(images / 127.5 - 1)
    assert_allclose(run.predict(images)["logits"], expected, atol=1e-5)


@pytest.mark.usefixtures("eager_execution")
def test_train_fails_if_the_saved_model_differs_from_the_trained_clone(monkeypatch):
    monkeypatch.setattr("keras_fanl.workflows.train.build_network", build_normalizing_network)
    monkeypatch.setattr("keras_fanl.graph.cloning.assign_weights", keras.Layer.set_weights)
    with pytest.raises(RuntimeError, match="differs from the trained model"):
        train_minimal(make_dataset())
    assert not Path("out/run.json").exists()


@pytest.mark.usefixtures("eager_execution")
def test_ordinal_run_reports_weighted_kappa():
    run = train_minimal(make_dataset(task="ordinal"), recipe="paper")
    assert "weighted_kappa" in json.loads((run.path / "metrics.json").read_text())["test"]


@pytest.mark.parametrize("shape", [(20,), (6, 6, 6)], ids=["sequences", "volumes"])
def test_other_ranks_train_evaluate_and_export(shape):
    with run_eagerly():
        run = train_minimal(make_dataset(shape), attention="fanl")
        assert keras_fanl.evaluate(run, make_dataset(shape), quick=True)["metrics"]["images"] == 33
    assert keras_fanl.export(run).stat().st_size > 10**6


def test_bfloat16_run_with_averaged_views_is_saved_in_float32():
    recipe = replace(RECIPES["best"], widths=SMALL_WIDTHS)
    settings = {"recipe": recipe, "modality": "cytology", "precision": "mixed_bfloat16"}
    run, images = train_minimal(make_dataset(), **settings), make_dataset().split("test").images
    assert {layer.dtype_policy.name for layer in run.model.layers} == {"float32"}
    rotated = run.predict(np.rot90(images, axes=(1, 2)))
    assert_allclose(run.predict(images)["logits"], rotated["logits"], atol=1e-5)
    assert run.network.predict_on_batch(images).shape == (33, 3)


@pytest.mark.usefixtures("eager_execution")
def test_run_is_replaced_only_with_overwrite_and_by_a_finished_run(run_directory):
    def read_files():
        return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}

    def interrupt_training(*_):
        raise KeyboardInterrupt

    for name in "notes.txt", "logs/notes.txt":
        (run_directory / name).write_text("the user's")
    write_output_text(run_directory / "report.html", "the report of the previous model")
    original_files = read_files()
    with pytest.raises(InputError, match="already contains a run"):
        train_minimal(make_dataset(), run_directory)
    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=interrupt_training)]
    for out in run_directory, "new":
        with pytest.raises(KeyboardInterrupt):
            train_minimal(make_dataset(), out, overwrite=True, callbacks=callbacks)
    assert read_files() == original_files
    assert not Path("new").exists()

    train_minimal(make_dataset(), run_directory, overwrite=True)
    assert keras_fanl.load(run_directory).input_shape == (8, 8, 1)
    remaining = {
        path.relative_to(run_directory).as_posix() for path in original_files if path.exists()
    }
    assert {"notes.txt", "logs/notes.txt"} <= remaining
    assert not any("report.html" in name or "tfevents" in name for name in remaining)


@pytest.mark.usefixtures("eager_execution")
def test_non_finite_loss_stops_training():
    with pytest.raises(FloatingPointError, match="epoch 1"):
        train_minimal(make_dataset(), learning_rate=1e30)
    assert not Path("out").exists()


def test_balancing_finds_a_rare_class_and_keeps_its_prevalence():
    def make_imbalanced_split(count, seed):
        images, labels = make_split(count, seed, (8, 8))
        is_kept = (labels < 2) | (np.arange(count) % 16 == 0)
        return images[is_kept], labels[is_kept]

    dataset = datasets.from_arrays(
        *map(make_imbalanced_split, (900, 2400, 4800), range(3), strict=True)
    )
    images, labels = dataset.split("test")
    sampler = BatchSampler(dataset, resolve_plan(RECIPES["default"], (619, 8, 8, 1), "none"), 0)
    sampled = np.concatenate([sampler[step][1].argmax(1) for step in range(100)])
    assert np.mean(sampled == 2) == pytest.approx(0.25, abs=0.04)  # Oversampled to the mean size
    for balance in "sampling", "loss":
        outputs = train_minimal(dataset, balance, epochs=6, balance=balance).predict(images)
        assert np.mean(outputs["label"][labels == 2] == "2") > 0.6
        prevalence = outputs["probabilities"][:, 2].mean()
        assert prevalence == pytest.approx(np.mean(labels == 2), abs=0.015)
