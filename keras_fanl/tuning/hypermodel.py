"""The model that `train` would select, as a KerasTuner `HyperModel`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.sources import Data
from keras_fanl.datasets.splitting import split_validation_indices
from keras_fanl.layers.registry import ATTENTION_LAYERS
from keras_fanl.runs.leakage import remove_leaks
from keras_fanl.training import Config
from keras_fanl.training.distribution import Devices, select_devices
from keras_fanl.training.model_factory import build_network
from keras_fanl.training.selection import select_model
from keras_fanl.training.trainer import train_network
from keras_fanl.tuning.search_space import (
    DEFAULT_CLUSTERS,
    MAX_CLUSTERS,
    MIN_CLUSTERS,
    REDUCTION_RATIOS,
)
from keras_fanl_runtime.errors import InputError, check_integer


class FANLHyperModel(keras_tuner.HyperModel):
    """Tunes FANL's K, reduction ratios, spatial gate and guidance, and the learning rate.

    The model is the one that `train` selects for the data and the settings. FANL-CNN has one
    reduction ratio for each block, and a backbone has one for all stages.

    The hypermodel holds the data, so call `tuner.search()` without any. The objective can be
    `val_accuracy` or `val_loss`. Each hyperparameter of the layer defaults to the paper's value.

    Trials use neither the test split nor the half of the validation split on which a run's
    thresholds are calibrated.

    Args:
        data: Anything that `keras_fanl.datasets.load` accepts.
        config: As in `keras_fanl.train`.
        images: The size of a random subset of the training split to train on. Defaults to all.
        devices: As in `keras_fanl.train`.
        cache: A directory for decoded images that do not fit in memory.
        **settings: As in `keras_fanl.train`.

    Raises:
        InputError: If the settings select another attention layer, or `from_run`.

    Example:
        >>> hypermodel = FANLHyperModel("digits", epochs=2)
        >>> tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=2)
        >>> tuner.search(verbose=0)
    """

    def __init__(
        self,
        data: Data | None,
        config: Config | str | os.PathLike[str] | None = None,
        *,
        images: int | None = None,
        devices: str | Devices | None = None,
        cache: Path | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(name="fanl")
        self.devices = select_devices(devices)
        requested = Config.resolve(config, **settings)
        if requested.attention != "fanl" or requested.from_run:
            raise InputError(
                "The search requires attention='fanl' and no `from_run`. Received: "
                f"attention={requested.attention!r}, from_run={requested.from_run!r}"
            )
        if images is not None:
            check_integer("images", images, minimum=2)
        self.config, dataset = select_model(data, config, settings, cache)
        self.dataset = _select_tuning_data(dataset, images)

    def configured(self, hp: keras_tuner.HyperParameters) -> Config:
        """Declare the search space in `hp`, and return the `Config` for its current values."""
        base_rate = self.config.recipe.learning_rate
        arguments = {
            "num_clusters": hp.Int(
                "num_clusters", MIN_CLUSTERS, MAX_CLUSTERS, default=DEFAULT_CLUSTERS
            )
        }
        if not self.config.has_backbone:
            arguments["reduction_ratios"] = [
                hp.Choice(f"ratio{block}", list(REDUCTION_RATIOS), default=default)
                for block, default in enumerate(ATTENTION_LAYERS["fanl"].reduction_ratios or (), 1)
            ]
        elif ratio := hp.Choice("reduction_ratio", [0, *REDUCTION_RATIOS], default=0):
            arguments["reduction_ratio"] = ratio  # With 0, each stage's width determines its ratio.
        return Config.resolve(
            self.config,
            **arguments,
            spatial_gate=bool(hp.Boolean("spatial_gate", default=True)),
            guidance=bool(hp.Boolean("guidance", default=True)),
            learning_rate=hp.Float(
                "learning_rate", base_rate / 4, base_rate * 3, sampling="log", default=base_rate
            ),
        )

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Build the network for the values in `hp`, from images in [−1, 1] to logits."""
        return build_network(self.configured(hp), self.dataset)

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: keras.Model,
        *,
        epochs: int | None = None,
        initial_epoch: int = 0,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: Any = None,
    ) -> dict[str, float]:
        """Train `model`, and return the last epoch's `val_accuracy` and `val_loss`."""
        config = self.configured(hp)
        if epochs is not None:
            config = Config.resolve(config, epochs=epochs - initial_epoch)
        devices, strategy = self.devices, getattr(model, "distribute_strategy", None)
        if strategy is not None and strategy.num_replicas_in_sync > 1:
            # The tuner built `model` under its own `distribution_strategy`.
            devices = Devices(strategy.num_replicas_in_sync, strategy)
        return self.evaluate_config(config, model, devices, callbacks)

    def evaluate_config(
        self,
        config: Config,
        network: keras.Model | None = None,
        devices: Devices | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> dict[str, float]:
        """Train with `config`, and return the last epoch's `val_accuracy` and `val_loss`.

        Args:
            config: The settings to train with.
            network: The network to train. Defaults to a new one, built from `config`.
            devices: Defaults to the constructor's `devices`.
            callbacks: Keras callbacks, whose `model` is the network.
        """
        trained = train_network(
            config, self.dataset, devices or self.devices, network=network, callbacks=callbacks
        )
        return {key: float(trained.logs[key]) for key in ("val_accuracy", "val_loss")}


def _select_tuning_data(dataset: Dataset, image_count: int | None) -> Dataset:
    """Keep up to `image_count` training samples and the model-selection half of validation."""
    dataset = remove_leaks(dataset)  # As in `train`, so that the validation halves are the same.
    train, val = dataset.split("train"), dataset.split("val")
    if image_count is not None:
        indices = np.random.default_rng(0).permutation(len(train.labels))[:image_count]
        train = train.take(np.sort(indices))
    selection_indices, _ = split_validation_indices(dataset.get_group_ids("val"))
    splits = {"train": train, "val": val.take(selection_indices)}
    return replace(dataset, splits=splits, metadata={})
