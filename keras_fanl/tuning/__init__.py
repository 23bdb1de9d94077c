"""Tune FANL's hyperparameters with KerasTuner."""

from keras_fanl.tuning.hypermodel import FANLHyperModel
from keras_fanl.tuning.result import SearchResult
from keras_fanl.tuning.search import tune
from keras_fanl.tuning.search_space import declare_hyperparameters

__all__ = ["FANLHyperModel", "SearchResult", "declare_hyperparameters", "tune"]
