"""Uncertainty scores to compare the uncertainty head with."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import special

from keras_fanl.explainability import make_layer_summarizer
from keras_fanl.graph.cloning import clone_layer, clone_with_weights
from keras_fanl.graph.rewriting import install_call_hooks
from keras_fanl.graph.runner import FunctionModel, run_model
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL, PlainGates, Pool, Views
from keras_fanl.types import Tensor
from keras_fanl_runtime.arrays import select_rows

MC_DROPOUT_PASSES = 20
DROPOUT_LAYERS = (keras.layers.Dropout, FANL, PlainGates)


class UncertaintyScore(NamedTuple):
    """One method's uncertainty for a batch.

    Attributes:
        values: The scores, (N,). A higher score means that an error is more likely.
        predicted: The predicted classes, (N,). A method that averages passes has its own.
        passes: The mean number of forward passes for an image.
    """

    values: np.ndarray
    predicted: np.ndarray
    passes: float


class UncertaintyScorer:
    """Computes every uncertainty score for one run, and compiles each method once.

    Args:
        model: The run's model, with its uncertainty head.
        network: The same model from raw pixel values to logits, in a single pass.
        view_count: The number of label-preserving flips, for test-time augmentation.
        ensemble: The models of other runs, to average with.
    """

    def __init__(
        self,
        model: keras.Model,
        network: keras.Model,
        view_count: int = 1,
        ensemble: Sequence[keras.Model] = (),
    ) -> None:
        self.model, self.network = model, network
        self.view_count, self.ensemble = view_count, ensemble
        self.summarize_layers = make_layer_summarizer(network)

    @cached_property
    def dropout_model(self) -> keras.Model:
        """The network with active dropout, which returns probabilities."""
        return make_mc_dropout_model(self.network)

    @cached_property
    def flip_model(self) -> keras.Model:
        """The network's probabilities, averaged over every flip."""
        views, pool, network = Views(self.view_count), Pool(self.view_count), self.network
        return FunctionModel(network, lambda x: pool.call([ops.softmax(network(views(x)))]))

    def compute_scores(
        self, images: np.ndarray, outputs: dict[str, np.ndarray], quick: bool = False
    ) -> dict[str, UncertaintyScore]:
        """Return each method's score.

        Args:
            images: Raw pixel values of shape (N, *input_shape).
            outputs: The result of `Run.predict` for them. The baselines ignore its flips.
            quick: Whether to omit MC dropout and flip averaging.
        """
        logits, passes = outputs["logits"].astype(float), outputs.get("passes", np.ones(1))
        pass_count = _count_passes(self.model)
        verdict_passes = round(pass_count * float(passes.mean()), 2)
        verdict = UncertaintyScore(outputs["uncertainty"], logits.argmax(axis=1), verdict_passes)
        if len(flipped := np.flatnonzero(passes > 1)):
            logits[flipped] = run_model(self.model, select_rows(images, flipped))["logits"]
        probabilities, sorted_logits = special.softmax(logits, axis=1), np.sort(logits, axis=1)
        single_pass = {
            "max-softmax": -probabilities.max(axis=1),
            "entropy": special.entr(probabilities).sum(axis=1),
            "logit margin": sorted_logits[:, -2] - sorted_logits[:, -1],
        }
        if layers := self.summarize_layers(images):
            single_pass["π, mean"] = np.mean([layer["pi"] for layer in layers.values()], axis=0)
            single_pass |= {f"π, {path}": layer["pi"] for path, layer in layers.items()}
            gammas = [layer["fusion_weights"][:, 2] for layer in layers.values()]
            single_pass["γ, mean"] = np.mean(gammas, axis=0)
        predicted = logits.argmax(axis=1)
        scores = {"verdict": verdict} | {
            name: UncertaintyScore(values, predicted, pass_count)
            for name, values in single_pass.items()
        }

        if not quick:
            samples = [run_model(self.dropout_model, images) for _ in range(MC_DROPOUT_PASSES)]
            scores["MC dropout"] = _score_mean_probabilities(samples, MC_DROPOUT_PASSES)
        if not quick and self.view_count > 1:
            samples = [run_model(self.flip_model, images)]
            scores["flip averaging"] = _score_mean_probabilities(samples, self.view_count)
        if self.ensemble:
            member_logits = (run_model(member, images)["logits"] for member in self.ensemble)
            samples = [probabilities, *(special.softmax(z, axis=1) for z in member_logits)]
            pass_count += sum(map(_count_passes, self.ensemble))
            scores["ensemble"] = _score_mean_probabilities(samples, pass_count)
        random_values = np.random.default_rng(0).random(len(images))
        return scores | {"random": UncertaintyScore(random_values, predicted, 0)}


def make_mc_dropout_model(network: keras.Model) -> keras.Model:
    """Return a seeded copy of `network` that outputs probabilities with every dropout active.

    Each dropout layer applies its own `noise_shape`. Batch normalization keeps its moving
    statistics, because the copy is frozen.
    """

    def call_in_training_mode(layer: keras.Layer, *args: Any, **kwargs: Any) -> Tensor:
        return layer(*args, **{**kwargs, "training": True})

    def clone_seeded(layer: keras.Layer) -> keras.Layer:
        # The torch backend ignores the seed state of a dropout layer that has no `seed`.
        is_dropout = isinstance(layer, keras.layers.Dropout)
        return clone_layer(layer, seed=1) if is_dropout else clone_layer(layer)

    clone = clone_with_weights(network, clone_seeded)
    clone.trainable = False
    dropouts = find_layers(clone, keras.layers.Dropout, sublayers=True).values()
    for seed, dropout in enumerate(dropouts, 1):
        if dropout.rate:
            dropout.seed_generator.state.assign(np.array([seed, 0]))
    hooks = {
        id(layer): call_in_training_mode for layer in find_layers(clone, DROPOUT_LAYERS).values()
    }
    stochastic = install_call_hooks(clone, hooks)
    return FunctionModel(stochastic, lambda images: ops.softmax(stochastic(images, training=False)))


def _score_mean_probabilities(samples: list[np.ndarray], pass_count: int) -> UncertaintyScore:
    mean = np.mean(samples, axis=0, dtype=float)
    return UncertaintyScore(-mean.max(axis=1), mean.argmax(axis=1), pass_count)


def _count_passes(model: keras.Model) -> int:
    return max((layer.count for layer in find_layers(model, Views).values()), default=1)
