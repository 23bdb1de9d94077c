from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from scipy import special

import keras_fanl
from keras_fanl import InputError
from keras_fanl.datasets.iterables import from_iterables
from keras_fanl.layers import FANL
from keras_fanl_cli.main import main
from tests.helpers import make_split, run_eagerly, write_image

SPLITS = [make_split(count, count, (8, 8, 3)) for count in (90, 60, 30)]


class ArrayBatches(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels

    def __len__(self):
        return -(-len(self.labels) // 16)

    def __getitem__(self, index):
        rows = slice(16 * index, 16 * (index + 1))
        return self.images[rows], self.labels[rows]


def make_tf_dataset(images, labels):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((images, labels)).batch(16)


def make_data_loader(images, labels):
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(images, labels, strict=True)), 16)


def build_model(*hidden, units=3, activation="softmax"):
    stack = [layers.Rescaling(1 / 64, -2), *hidden, layers.Flatten()]
    output = layers.Dense(units, activation, name="verdict")  # The library's name for its head
    return keras.Sequential([keras.Input((8, 8, 3)), *stack, output])


@pytest.mark.parametrize("make_batches", [ArrayBatches, make_tf_dataset, make_data_loader])
def test_from_iterables_reads_every_batch(make_batches):
    dataset = from_iterables([make_batches(*split) for split in SPLITS])
    np.testing.assert_equal([tuple(split) for split in dataset.splits.values()], SPLITS)


def test_from_iterables_rejects_infinite_and_unbatched_data():
    batches = make_tf_dataset(*SPLITS[0])
    for train, message in (batches.repeat(), "finite"), (batches.unbatch(), "yield batches"):
        with pytest.raises(InputError, match=message):
            from_iterables([train, batches])


@pytest.mark.every_backend
def test_create_run_keeps_the_models_predictions():
    model = build_model(layers.Conv2D(4, 3), FANL())
    data = tuple(ArrayBatches(*split) for split in SPLITS)
    with run_eagerly():
        keras_fanl.create_run(model, data, "run", class_names=["a", "b", "c"])
        run, images = keras_fanl.load("run"), SPLITS[2][0]
        probabilities = special.softmax(run.predict(images)["logits"], axis=1)
        assert_allclose(probabilities, model.predict_on_batch(images), atol=1e-5)
    assert (run.class_names, run.calibration.images) == (["a", "b", "c"], 60)


@pytest.mark.parametrize("has_feature_map", [True, False])
def test_every_command_works_on_a_created_run(has_feature_map):
    for split, (images, labels) in zip(("train", "val", "test"), SPLITS, strict=True):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            write_image(
                f"data/{split}/{'ab'[min(label, 1)]}/{index}.png", image[..., 0].repeat(2, 0)
            )
    hidden = [layers.Conv2D(4, 3)] if has_feature_map else []
    with run_eagerly():
        keras_fanl.create_run(build_model(*hidden, units=1, activation=None), "data", "run")
        assert keras_fanl.evaluate("run", quick=True)["metrics"]["images"] == 30
        assert main(["calibrate", "run", "--refer", "20%"]) == 0
        assert main(["predict", "run", "data/test", "--out", "labels.csv"]) == 0
        assert main(["explain", "run", str(next(Path("data/test/a").iterdir()))]) == 0
    assert main(["export", "run"]) == 0
    assert len(Path("labels.csv").read_text().splitlines()) == 31


@pytest.mark.usefixtures("eager_execution")
def test_create_run_supports_multi_label_probabilities():
    model = build_model(activation="sigmoid")
    data = tuple((images, 1 - np.eye(3)[labels]) for images, labels in SPLITS)
    outputs = keras_fanl.create_run(model, data, "run").predict(SPLITS[2][0])
    probabilities = 1 / (1 + np.exp(-outputs["logits"]))
    assert_allclose(probabilities, model.predict_on_batch(SPLITS[2][0]), atol=1e-5)
    assert outputs["findings"].shape == probabilities.shape
    assert keras_fanl.evaluate("run", data, quick=True)["metrics"]["images"] == 30


def test_create_run_rejects_a_class_mismatch_and_an_ambiguous_order():
    with pytest.raises(InputError, match="each of the 3 classes"):
        keras_fanl.create_run(build_model(units=2), tuple(SPLITS), "run")
    for index, (image, label) in enumerate(zip(*SPLITS[0], strict=True)):
        write_image(f"data/{('grade 1', 'grade 2', 'grade 10')[label]}/{index}.png", image)
    with pytest.raises(InputError, match="Set `class_names`"):
        keras_fanl.create_run(build_model(), "data", "run")
    assert not Path("run").exists()


@pytest.mark.usefixtures("eager_execution")
def test_create_run_saves_a_keras_hub_transformer_with_fanl():
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((8, 8, 3), 4, 1, 1, 8, 8, dropout_rate=0.1)
    inputs = keras.Input((8, 8, 3))
    tokens = keras_fanl.insert_attention(backbone)(layers.Rescaling(1 / 64, -2)(inputs))
    model = keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling1D()(tokens)))
    run, images = keras_fanl.create_run(model, tuple(SPLITS), "run"), SPLITS[2][0]
    assert_allclose(run.predict(images)["logits"], model.predict_on_batch(images), atol=1e-5)
    assert "π, mean" in keras_fanl.evaluate(run, tuple(SPLITS), quick=True)["scores"]
