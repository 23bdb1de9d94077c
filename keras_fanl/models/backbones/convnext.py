"""timm's ConvNeXt checkpoints, for which KerasHub has no converter."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_fanl.layers.channel_scale import ChannelScale
from keras_fanl.models.backbones.base import ImageShape
from keras_fanl_runtime.errors import InputError

ARCHITECTURE_PATTERN = re.compile(r"convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)")
EPSILON = 1e-6


def build_convnext(weights: Mapping[str, np.ndarray], input_shape: ImageShape) -> keras.Model:
    """Build a ConvNeXt (Liu et al., 2022) without its head, in the sizes that `weights` has.

    The depthwise kernels are frozen. They hold 2% of the weights, but on a CPU their gradients take
    a third of TensorFlow's training step.

    Args:
        weights: A state dict with timm's keys.
        input_shape: (height, width, 3).

    Returns:
        A Functional model from standardized images to the last feature map.

    Raises:
        InputError: If `weights` lacks a key.
    """

    def apply_layer(layer_class: Any, key: str, x: KerasTensor, *args: Any, **kwargs: Any) -> Any:
        """Call a new layer on `x`, and assign it the `weight` and `bias` under `key`."""
        layer = layer_class(*args, name=key.replace(".", "_"), **kwargs)
        outputs = layer(x)
        weight = weights[f"{key}.weight"]
        if weight.ndim == 4:  # From (out, in, height, width)
            weight = weight.transpose(2, 3, 1, 0)
        elif weight.ndim == 2:
            weight = weight.T
        layer.set_weights([weight.reshape(layer.weights[0].shape), weights[f"{key}.bias"]])
        return outputs

    def apply_norm(key: str, x: KerasTensor) -> KerasTensor:
        return apply_layer(layers.LayerNormalization, key, x, epsilon=EPSILON)

    def apply_patch_conv(key: str, x: KerasTensor) -> KerasTensor:
        width, _, size, _ = weights[f"{key}.weight"].shape
        return apply_layer(layers.Conv2D, key, x, width, size, size, kernel_initializer="zeros")

    def apply_dense(key: str, x: KerasTensor, activation: str | None = None) -> KerasTensor:
        width = len(weights[f"{key}.bias"])
        return apply_layer(layers.Dense, key, x, width, activation, kernel_initializer="zeros")

    def apply_block(key: str, x: KerasTensor) -> KerasTensor:
        name, size = key.replace(".", "_"), weights[f"{key}.conv_dw.weight"].shape[-1]
        options = {"padding": "same", "depthwise_initializer": "zeros", "trainable": False}
        y = apply_layer(layers.DepthwiseConv2D, f"{key}.conv_dw", x, size, **options)
        y = apply_dense(f"{key}.mlp.fc1", apply_norm(f"{key}.norm", y), "gelu")
        scale = ChannelScale(name=f"{name}_scale")
        y = scale(apply_dense(f"{key}.mlp.fc2", y))
        scale.set_weights([weights[f"{key}.gamma"]])
        return layers.Add(name=name)([x, y])

    matches = filter(None, (re.match(r"stages\.(\d+)\.blocks\.(\d+)", key) for key in weights))
    inputs = keras.Input(input_shape)
    try:
        x = apply_norm("stem.1", apply_patch_conv("stem.0", inputs))
        for stage, block in sorted({(int(match[1]), int(match[2])) for match in matches}):
            if stage and not block:
                x = apply_norm(f"stages.{stage}.downsample.0", x)
                x = apply_patch_conv(f"stages.{stage}.downsample.1", x)
            x = apply_block(f"stages.{stage}.blocks.{block}", x)
    except KeyError as error:
        raise InputError(f"`weights` must be a timm ConvNeXt's. It lacks {error}.") from error
    return keras.Model(inputs, x, name="convnext")
