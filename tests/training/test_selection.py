from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_fanl import InputError
from keras_fanl.datasets import from_arrays
from keras_fanl.training import RECIPES, Config, selection
from tests.helpers import make_dataset, make_split, write_convnext, write_image


def select_model(data, source=None, **settings):
    return selection.select_model(data, source, settings, None)


def write_images(shape):
    rng = np.random.default_rng(0)
    for index in range(24):
        write_image(f"images/{'ab'[index % 2]}/{index}.png", rng.integers(0, 255, shape, "uint8"))
    return "images"


@pytest.fixture
def auto_backbone(monkeypatch):
    monkeypatch.setitem(selection.AUTO_BACKBONES, "default", write_convnext("convnext"))
    return selection.AUTO_BACKBONES["default"]


@pytest.mark.parametrize(
    ("shape", "has_backbone"),
    [((64, 64), True), ((28, 28), True), ((8, 8), False), ((64, 64, 2, 1), False)],
)
def test_auto_selects_a_backbone_by_image_size(auto_backbone, shape, has_backbone):
    config, _ = select_model(make_dataset(shape), epochs=3, balance="sampling")
    assert config.backbone == (auto_backbone if has_backbone else "none")
    expected = RECIPES["default-backbone" if has_backbone else "default"]
    assert config.recipe == replace(expected, epochs=3, balance="sampling")
    config.save("config.toml")
    assert select_model(make_dataset(shape), "config.toml")[0] == config


@pytest.mark.usefixtures("auto_backbone")
def test_auto_trains_fanl_cnn_on_many_small_images():
    dataset = from_arrays(make_split(3001, 0, (28, 28)), make_split(9, 1, (28, 28)))
    assert select_model(dataset)[0].backbone == "none"


@pytest.mark.usefixtures("auto_backbone")
@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "None"},
        {"backbone": None},
        {"recipe": "paper"},
        {"recipe": replace(RECIPES["paper"], epochs=2)},
        {"attention": "matched"},
        {"widths": (8, 8, 8, 8, 8)},
        {"reduction_ratios": (2, 2, 2, 2, 2)},
    ],
)
def test_fanl_cnn_settings_override_auto(settings):
    config, _ = select_model(make_dataset((64, 64)), **settings)
    assert (config.backbone, config.recipe.refit_head) == ("none", False)


@pytest.mark.usefixtures("auto_backbone")
@pytest.mark.parametrize(
    ("shape", "expected"), [((250, 300), (224, 224)), ((90, 80), (85, 85)), ((50, 200), (50, 200))]
)
def test_files_are_read_as_squares_unless_they_are_elongated(shape, expected):
    assert select_model(write_images(shape))[1].input_shape == (*expected, 1)


def test_auto_falls_back_to_fanl_cnn_without_a_network(caplog):
    config, dataset = select_model(write_images((200, 150)))
    assert (config.backbone, config.recipe) == ("none", RECIPES["default"])
    assert dataset.input_shape == (128, 96, 1)
    assert "Training FANL-CNN from scratch instead" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "ResNet5"}, "Similar names: resnet50"),
        ({"backbone": "timm/resnet18.a1_in1k"}, "Could not download config.json"),
        ({"backbone": "ResNet50", "weights": "missing.h5"}, "missing.h5"),
        ({"backbone": "model:mine"}, "pass that model to `train` again"),
    ],
)
def test_unusable_backbone_fails_before_the_data_is_read(settings, message):
    with pytest.raises(InputError, match=message):
        select_model("no-such-data", **settings)


def test_partial_recipe_table_applies_to_the_selected_model(auto_backbone):
    Path("config.toml").write_text("[recipe]\nmuon = true\n")
    config, _ = select_model(make_dataset((64, 64)), "config.toml")
    assert config.recipe == replace(RECIPES["default-backbone"], muon=True)
    assert Config.resolve(config, backbone="none").recipe == RECIPES["default"]


@pytest.mark.usefixtures("auto_backbone")
def test_format_1_configuration_keeps_its_model_and_recipe(format_1_directory):
    for path in format_1_directory.glob("runs/*/config.toml"):
        saved = Config.resolve(path, from_run=None)
        assert (saved.recipe.refit_head, saved.recipe.strong_augmentation) == (False, False)
        if not saved.has_backbone:
            reading = {"image_size": None, "group_by": None, "fold": None, "task": None}
            config, _ = select_model(make_dataset((64, 64)), saved, **reading)
            assert (config.backbone, config.recipe) == ("none", saved.recipe)
