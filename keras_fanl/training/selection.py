"""Select a run's model and recipe for its data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.format_inference import is_full_size_image
from keras_fanl.datasets.sources import Data
from keras_fanl.models.backbones import is_local_directory
from keras_fanl.models.backbones.base import DownloadError
from keras_fanl.runs.record import read_record
from keras_fanl.runs.run import PRETRAINED_DIRECTORY, find_run
from keras_fanl.training.config import FANL_CNN_ARGUMENTS, Config, ConfigSource
from keras_fanl.training.recipes import BACKBONE_SUFFIX, MAX_SMALL_DATASET, RECIPES, adapt_recipe

logger = logging.getLogger("keras_fanl")

# By recipe. Both have the Apache-2.0 licence.
AUTO_BACKBONES = {"default": "timm/convnext_atto.d2_in1k", "best": "facebook/dinov2-small"}
MIN_ENLARGED_SIZE = 28


def select_model(
    data: Data | None, source: ConfigSource, settings: dict[str, Any], cache: Path | None
) -> tuple[Config, Dataset]:
    """Load the data, and return it with a configuration whose `backbone` is not `"auto"`.

    Args:
        data: As in `Config.load_data`, like `cache`.
        source: As in `Config.resolve`, like `settings`.

    Raises:
        InputError: If a setting or the data is invalid. A named backbone is checked first.
    """
    config = Config.resolve(source, **settings)
    if config.backbone != "auto" or not (backbone := _propose_backbone(config)):
        config = resolve_sources(config)
        if config.has_backbone:
            config.open_backbone()
        return config, config.load_data(data, cache)

    candidate = Config.resolve(source, **settings | {"backbone": backbone})
    dataset = candidate.load_data(data, cache)
    if not _suits_backbone(dataset):
        return resolve_sources(config), dataset
    try:
        candidate.open_backbone()
    except DownloadError as error:
        logger.warning("%s Training FANL-CNN from scratch instead, which is less accurate.", error)
        config = resolve_sources(config)
        return config, config.load_data(data, cache)
    return candidate, dataset


def resolve_sources(config: Config) -> Config:
    """Return `config` with absolute paths, with FANL-CNN for `"auto"`, and adapted to `from_run`.

    The source run provides the default image size, and selects the recipe's variant.
    """
    if config.backbone == "auto":
        config = replace(config, backbone="none")
    if config.has_backbone and is_local_directory(config.backbone):
        config = replace(config, backbone=str(Path(config.backbone).resolve()))
    if not config.from_run:
        return config
    path = find_run(config.from_run)
    record = read_record(path)
    recipe_name = record["plan"]["recipe"].get("name", "") if record["plan"] else ""
    return replace(
        config,
        image_size=config.image_size or tuple(record["input_shape"][:-1]),
        from_run=config.from_run
        if path.is_relative_to(PRETRAINED_DIRECTORY)
        else str(path.resolve()),
        recipe=adapt_recipe(config.recipe, recipe_name.endswith(BACKBONE_SUFFIX)),
    )


def _suits_backbone(dataset: Dataset) -> bool:
    """Return whether the images are full-size, or so few that pretraining outweighs enlarging."""
    *sizes, channel_count = dataset.input_shape
    if len(dataset.split("train").labels) <= MAX_SMALL_DATASET and min(sizes) >= MIN_ENLARGED_SIZE:
        return len(sizes) == 2 and channel_count in (1, 3)
    return is_full_size_image(dataset.input_shape)


def _propose_backbone(config: Config) -> str | None:
    """Return the recipe's backbone, or `None` if a setting applies only to FANL-CNN."""
    name = config.recipe.name
    requires_fanl_cnn = (
        name + BACKBONE_SUFFIX not in RECIPES
        or config.recipe.widths != RECIPES[name].widths
        or config.from_run
        or config.weights == "random"
        or config.attention == "matched"
        or config.model.keys() & set(FANL_CNN_ARGUMENTS) - {"guidance"}
    )
    return None if requires_fanl_cnn else AUTO_BACKBONES.get(name, AUTO_BACKBONES["default"])
