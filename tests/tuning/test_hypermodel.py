import keras_tuner
import numpy as np
import pytest

from keras_fanl import datasets
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl.tuning import FANLHyperModel
from tests.helpers import make_dataset, make_split, to_numpy, write_convnext


@pytest.mark.every_backend
@pytest.mark.usefixtures("eager_execution")
def test_hypermodel_trains_in_keras_tuner_random_search():
    hypermodel = FANLHyperModel(make_dataset(), widths=(4, 4, 8, 8, 8))
    tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=1, seed=1)
    tuner.search(epochs=2, verbose=0)
    trial, model = tuner.oracle.get_best_trials()[0], tuner.get_best_models()[0]
    images, labels = hypermodel.dataset.split("val")
    assert np.mean(to_numpy(model(images / 127.5 - 1)).argmax(1) == labels) >= trial.score
    assert model.get_layer("fanl2").num_clusters == trial.hyperparameters["num_clusters"]


def test_trials_do_not_validate_on_copies_of_training_images():
    train, val = make_split(20, 0), make_split(20, 1)
    leaky_val = tuple(np.concatenate(arrays) for arrays in zip(train, val, strict=True))
    images, _ = FANLHyperModel(datasets.from_arrays(train, leaky_val)).dataset.split("val")
    assert len(images) == 10
    assert {image.tobytes() for image in np.asarray(images)} < {image.tobytes() for image in val[0]}


def test_backbone_is_tuned_with_one_reduction_ratio():
    hypermodel = FANLHyperModel(make_dataset((16, 16, 3)), backbone=write_convnext("convnext"))
    hp = keras_tuner.HyperParameters()
    hypermodel.configured(hp)
    hp.values.update(num_clusters=5, reduction_ratio=2)
    layers = find_layers(hypermodel.build(hp), FANL, sublayers=True).values()
    assert {(layer.num_clusters, layer.reduction_ratio) for layer in layers} == {(5, 2)}
    assert "ratio1" not in hp.values
