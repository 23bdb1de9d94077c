"""Build a classifier on a backbone, with its preprocessing and with attention after its stages."""

from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_fanl.graph.cloning import assign_weights
from keras_fanl.graph.hub_encoders import find_transformer_stage_ends
from keras_fanl.graph.rewriting import call_inline, flatten_graph
from keras_fanl.graph.stages import find_stage_ends
from keras_fanl.graph.traversal import is_atomic_model
from keras_fanl.layers import Resample
from keras_fanl.models.attention_backbone import (
    AttentionBackbone,
    get_insertion_indices,
    has_hub_layers,
)
from keras_fanl.models.attention_factory import AttentionFactory
from keras_fanl.models.attention_graph import splice_attention
from keras_fanl.models.backbones.base import Backbone, Preprocessing
from keras_fanl.models.backbones.checkpoints import summarize_error
from keras_fanl.models.stage_head import apply_stage_head, pool_positions
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import LUMA


def build_backbone_classifier(
    backbone: Backbone,
    input_shape: tuple[int, ...],
    num_classes: int,
    attention: str | None = "fanl",
    *,
    side: int | None = None,
    trainable_stages: int | None = None,
    pool_all_stages: bool = True,
    **arguments: Any,
) -> keras.Model:
    """Build a classifier that includes its backbone's preprocessing.

    Args:
        backbone: The result of `backbones.open_backbone`.
        input_shape: (height, width, 1) or (height, width, 3).
        num_classes: The number of logits.
        attention: As in `insert_attention`, or `None`. It follows each trainable stage.
        side: The size at which the backbone should run. See `Backbone.fit_size`.
        trainable_stages: The number of last stages that are trainable, or `None` for all.
        pool_all_stages: Whether the linear head reads every stage, or only the last.
        **arguments: Passed to each attention layer.

    Returns:
        A Functional model from images in [−1, 1] to logits of shape (B, num_classes).

    Raises:
        InputError: If `input_shape` is unsupported, or the backbone cannot be built.
    """
    if len(input_shape) != 3 or input_shape[-1] not in (1, 3, backbone.channel_count):
        raise InputError(
            f"A backbone requires 2D grayscale or RGB images. Received: input_shape={input_shape}"
        )
    size = backbone.fit_size(input_shape[0], input_shape[1], side)
    try:
        model = backbone.build_model((*size, backbone.channel_count))
    except InputError:
        raise
    except Exception as error:  # Keras raises a bare `Exception` for a failed download.
        raise InputError(
            f"Could not build `backbone`: {summarize_error(error)} "
            "`weights` also accepts the path of a local file."
        ) from error
    extractor = _build_stage_extractor(model, attention, trainable_stages, arguments)

    inputs = keras.Input(input_shape, name="images")
    x = inputs if size == input_shape[:2] else Resample(size, name="resample")(inputs)
    x = convert_channels(x, backbone.channel_count)
    if backbone.channel_count == 3:
        x = apply_preprocessing(x, backbone.preprocessing)
    if is_atomic_model(extractor):
        stages = extractor(keras.tree.map_structure(lambda _: x, extractor.input))
    else:
        stages = call_inline(extractor, x)
    stages = keras.tree.flatten(stages)
    if pool_all_stages:
        return keras.Model(inputs, apply_stage_head(stages, num_classes))
    x = layers.Dropout(0.2, name="head_dropout")(pool_positions(stages[-1], "head_pool"))
    return keras.Model(inputs, layers.Dense(num_classes, name="logits")(x))


def _build_stage_extractor(
    model: keras.Model, attention: str | None, trainable_stages: int | None, arguments: Any
) -> keras.Model:
    """Return a model that takes over the layers of `model`, and outputs each of its stages."""
    is_atomic = has_hub_layers(model)
    model = model if is_atomic else flatten_graph(model)
    stage_ends = find_transformer_stage_ends(model) or find_stage_ends(model, -1)
    if not stage_ends or (not is_atomic and any(map(is_atomic_model, model.layers))):
        raise InputError(
            "`backbone` must be a convolutional network or a KerasHub backbone that is not nested "
            f"in another model. Received: model '{model.name}'"
        )
    frozen_count = max(len(stage_ends) - (trainable_stages or len(stage_ends)), 0)
    targets = stage_ends[frozen_count:] if attention else []
    factory = AttentionFactory(model, attention or "fanl", arguments)
    if is_atomic:
        target_indices = get_insertion_indices(model, targets)
        stage_indices = get_insertion_indices(model, stage_ends)
        extractor = AttentionBackbone(
            model, target_indices, factory.make_layer, "backbone", stage_indices
        )
    else:
        extractor = splice_attention(model, targets, factory.make_layer, lambda x: x, stage_ends)
    factory.initialize_layers()
    if frozen_count:
        keras.Model(extractor.input, extractor.outputs[frozen_count - 1]).trainable = False
    return extractor


def apply_preprocessing(x: KerasTensor, preprocessing: Preprocessing) -> KerasTensor:
    """Map RGB images of shape (B, H, W, 3) from [−1, 1] to a backbone's input range."""
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    permutation = np.eye(3)[::-1] if preprocessing.bgr else np.eye(3)
    return _mix_channels(x, permutation * 127.5 / std, (127.5 - mean) / std, "preprocess")


def convert_channels(x: KerasTensor, channel_count: int) -> KerasTensor:
    """Convert grayscale images to RGB, or RGB images to grayscale, where necessary.

    Raises:
        InputError: If another conversion would be required.
    """
    if x.shape[-1] == channel_count:
        return x
    if len(x.shape) != 4 or {x.shape[-1], channel_count} != {1, 3}:
        raise InputError(
            f"The model requires {channel_count} channels. Received: input_shape={x.shape[1:]}"
        )
    kernel = np.ones((1, 3)) if channel_count == 3 else LUMA[:, None]
    return _mix_channels(x, kernel, np.zeros(channel_count))


def _mix_channels(
    x: KerasTensor, kernel: np.ndarray, bias: np.ndarray, name: str | None = None
) -> KerasTensor:
    """Compute `x @ kernel + bias` in a frozen layer, which is serialized without code."""
    layer = layers.Dense(len(bias), trainable=False, dtype="float32", name=name)
    x = layer(x)
    assign_weights(layer, [kernel, bias])
    return x
