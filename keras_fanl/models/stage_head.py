"""The linear head that reads every stage of a backbone."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.layers import SpreadPool

NORM_NAME, DESCRIPTORS_NAME = "head_norm", "descriptors"
POOL_NAME_PATTERN = re.compile(r"stage(\d+)_pool")
NORM_EPSILON = 1e-3


class FeatureBlock(NamedTuple):
    """Consecutive head features: one statistic of each channel of the stage at `stage_index`."""

    stage_index: int
    width: int


def apply_stage_head(stages: list[KerasTensor], class_count: int) -> KerasTensor:
    """Return logits from the channel means of all stages, and from a transformer's class token."""
    features = [pool_positions(x, f"stage{index}_pool") for index, x in enumerate(stages, 1)]
    if len(stages[-1].shape) == 3:
        features.append(stages[-1][:, 0])
    return _apply_linear_head(layers.Concatenate(name=DESCRIPTORS_NAME)(features), class_count)


def has_stage_head(network: keras.Model) -> bool:
    """Return whether `network` ends in `apply_stage_head` or in `replace_head`."""
    return any(layer.name == NORM_NAME for layer in network.layers)


def build_feature_model(network: keras.Model) -> tuple[keras.Model, list[FeatureBlock]]:
    """Return `network` without its stage head, and the blocks of the features that it then returns.

    They are the head's descriptors, followed by the `SpreadPool` of each stage. Training reads only
    the descriptors, because the backbone learns worse features through a maximum.
    """
    stages, descriptors = {}, []
    blocks: list[FeatureBlock] = []

    def collect_features(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        if match := POOL_NAME_PATTERN.fullmatch(operation.name):
            stages[int(match[1]) - 1] = args[0]
        elif operation.name == DESCRIPTORS_NAME:
            descriptors.append(outputs)
            blocks.extend(FeatureBlock(index, x.shape[-1]) for index, x in enumerate(args[0]))
        return outputs

    graph, spreads = rewrite_graph(network, collect_features), []
    for index, stage in sorted(stages.items()):
        spreads += SpreadPool(dtype="float32", name=f"stage{index + 1}_spread")(stage)
        blocks += [FeatureBlock(index, stage.shape[-1])] * 2
    features = layers.Concatenate(name="head_features")(descriptors + spreads)
    return keras.Model(graph.input, features), blocks


def replace_head(network: keras.Model, weights: Sequence[np.ndarray]) -> keras.Model:
    """Return a model that shares the backbone of `network`, with a new head on all its features.

    Args:
        network: A model with a stage head. It is not modified.
        weights: The mean and the variance of the output of `build_feature_model`, and the kernel
            and the bias that map the standardized features to logits.
    """
    feature_model, _ = build_feature_model(network)
    logits = _apply_linear_head(feature_model.output, len(weights[-1]))
    model = keras.Model(feature_model.input, logits)
    model.get_layer(NORM_NAME).set_weights(weights[:2])
    model.get_layer("logits").set_weights(weights[2:])
    return model


def pool_positions(x: KerasTensor, name: str) -> KerasTensor:
    """Return the channel means of a channels-last tensor, of shape (B, C)."""
    if len(x.shape) == 2:
        return x
    pooling_class = getattr(layers, f"GlobalAveragePooling{len(x.shape) - 2}D")
    return pooling_class(data_format="channels_last", name=name)(x)


def _apply_linear_head(features: KerasTensor, class_count: int) -> KerasTensor:
    norm = layers.BatchNormalization(
        epsilon=NORM_EPSILON, center=False, scale=False, name=NORM_NAME
    )
    x = layers.Dropout(0.1, name="head_dropout")(norm(features))
    return layers.Dense(class_count, kernel_initializer="zeros", name="logits")(x)
