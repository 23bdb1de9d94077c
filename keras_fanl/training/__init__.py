"""Configure a training run and fit a network's weights."""

from keras_fanl.training.config import Config
from keras_fanl.training.recipes import RECIPES, Recipe

__all__ = ["RECIPES", "Config", "Recipe"]
