from pathlib import Path

import pytest

import keras_fanl
from keras_fanl import InputError
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl.training import Config
from keras_fanl.training.model_factory import build_network
from tests.helpers import make_dataset


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed = 1", "bad.toml: sed"),
        ("seed = 'one'", "bad.toml: seed"),
        ("[recipe]\nepoch = 3", "recipe.epoch"),
        ("recipe = 'fast'", "recipe='fast'"),
        ("[model]\nclusters = 3", "Did you mean `num_clusters`"),
        ("seed =", "not a TOML file"),
    ],
)
def test_train_names_an_invalid_config_entry(text, message):
    Path("bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        keras_fanl.train(make_dataset(), "out", config="bad.toml")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean `epochs`"),
        ({"epoch": 3, "backbone": "MobileNet", "attention": None}, "epoch=3"),
        ({"num_clusters": 4, "attention": "se"}, "num_clusters=4"),
        ({"reduction_ratios": [4] * 5, "backbone": "MobileNet"}, "reduction_ratios="),
        ({"attention": "matched", "backbone": "MobileNet"}, "`backbone` must be unset"),
        ({"weights": "model.weights.h5"}, "requires `backbone`"),
        ({"from_run": "pathmnist", "num_clusters": 4}, "fixes the architecture"),
    ],
)
def test_train_rejects_an_unused_setting_before_reading_data(settings, message):
    with pytest.raises(InputError, match=message):
        keras_fanl.train("absent", "out", **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, True), ({"recipe": "paper"}, False), ({"normalize": False}, False)],
)
def test_recipe_selects_the_form_of_fanl(settings, expected):
    network = build_network(Config.resolve(None, **settings), make_dataset())
    assert {layer.normalize for layer in find_layers(network, FANL).values()} == {expected}


def test_config_round_trips_reading_options():
    config = Config.resolve(None, image_size=32, class_order="low,high", volumes=True)
    config.save("config.toml")
    assert Config.resolve("config.toml") == config
    assert (config.reading.image_size, config.reading.class_order) == ((32,), ("low", "high"))
