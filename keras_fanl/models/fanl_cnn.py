"""Build FANL-CNN and its baselines."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor

from keras_fanl import layers
from keras_fanl.layers._sublayers import make_batch_norm, make_uniform_initializer
from keras_fanl.layers.registry import ATTENTION_LAYERS
from keras_fanl_runtime.errors import InputError, check_choice, check_integer

BLOCK_COUNT = 5
WIDTHS = (16, 32, 64, 128, 256)
MATCHED_WIDTHS = (17, 35, 68, 139, 276)
HEAD_LAYERS = ((512, 0.3), (256, 0.2), (128, 0.0))  # (units, dropout rate)


def FANLCNN(
    input_shape: Sequence[int],
    num_classes: int,
    attention: str | None = "fanl",
    *,
    guidance: bool = True,
    widths: Sequence[int] = WIDTHS,
    reduction_ratios: Sequence[int] | None = None,
    dtype: str | None = None,
    name: str = "fanl_cnn",
    **attention_arguments: Any,
) -> keras.Model:
    """Build five convolution blocks, each followed by attention, and a dense head.

    At 28×28 pixels this is the paper's network. For other sizes, each axis is downsampled to at
    most 4 positions (3 for volumes), so that the last block's receptive field covers the input.

    Args:
        input_shape: (*spatial_shape, channels), with one to three spatial axes.
        num_classes: The number of logits.
        attention: `"fanl"`, `"se"`, `"cbam"`, `"eca"`, `"ca"`, `"plain"` or `None`.
        guidance: Whether each FANL is guided by the previous one.
        widths: The number of channels in each of the five blocks.
        reduction_ratios: One ratio per block. Defaults to the ratios in the paper's tables.
        dtype: A dtype policy, such as `"mixed_bfloat16"`. The head is always float32.
        name: The model's name.
        **attention_arguments: Passed to every attention layer, such as `num_clusters=5`.

    Returns:
        A Functional model from channels-last inputs in [−1, 1] to logits (B, num_classes).

    Raises:
        InputError: If an argument is invalid.

    Example:
        >>> model = keras_fanl.models.FANLCNN((28, 28, 3), num_classes=9, num_clusters=5)
        >>> model.output_shape
        (None, 9)
    """
    check_choice("attention", attention, (*ATTENTION_LAYERS, None))
    check_integer("num_classes", num_classes)
    if not 2 <= len(input_shape) <= 4 or not all(input_shape):
        raise InputError(
            "`input_shape` must be one to three static spatial sizes followed by the number of "
            f"channels. Received: input_shape={input_shape}"
        )
    for argument, values in ("widths", widths), ("reduction_ratios", reduction_ratios):
        if values is not None and len(values) != BLOCK_COUNT:
            raise InputError(
                f"`{argument}` must have {BLOCK_COUNT} values. Received: {argument}={values}"
            )
    if attention is None and attention_arguments:
        received = ", ".join(f"{key}={value!r}" for key, value in attention_arguments.items())
        raise InputError(f"`attention=None` accepts no attention arguments. Received: {received}")

    inputs = x = keras.Input(tuple(input_shape), name="images")
    guide = None
    for index, (strides, pool_size) in enumerate(_plan_downsampling(input_shape[:-1])):
        block_name = f"block{index + 1}"
        x = layers.ConvBlock(widths[index], strides, pool_size, dtype=dtype, name=block_name)(x)
        if attention is None:
            continue
        spec = ATTENTION_LAYERS[attention]
        arguments: dict[str, Any] = {"data_format": "channels_last", "dtype": dtype}
        if ratios := reduction_ratios or spec.reduction_ratios:
            arguments["reduction_ratio"] = ratios[index]
        arguments |= {**attention_arguments, "name": f"{attention}{index + 1}"}
        if spec.accepts_guide:
            if index == BLOCK_COUNT - 1:  # The paper's last block has no spatial gate.
                arguments["spatial_gate"] = False
            layer = spec.layer_class(guidance=guidance, **arguments)
            x = guide = layer(x, guide=guide if guidance else None)
        else:
            x = spec.layer_class(**arguments)(x)
    return keras.Model(inputs, _apply_head(x, num_classes), name=name)


def MatchedCNN(input_shape: Sequence[int], num_classes: int, **arguments: Any) -> keras.Model:
    """Build the CNN without attention, widened to FANL-CNN's number of parameters.

    The paper does not publish the widths. This model uses 17, 35, 68, 139 and 276.

    Args:
        input_shape: (*spatial_shape, channels), with one to three spatial axes.
        num_classes: The number of logits.
        **arguments: `dtype` and `name`, as in `FANLCNN`.

    Returns:
        A Functional model from channels-last inputs in [−1, 1] to logits (B, num_classes).

    Raises:
        InputError: If an argument is invalid.
    """
    arguments = {"name": "matched_cnn", **arguments}
    return FANLCNN(input_shape, num_classes, None, widths=MATCHED_WIDTHS, **arguments)


def _plan_downsampling(sizes: Sequence[int]) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return each block's `(strides, pool_size)` for an input with spatial shape `sizes`."""
    # Blocks 1–3 pool, as in the paper. Further halvings go to block 1's stride, where they save
    # the most computation, then to block 4's pooling, then to block 1's stride again.
    max_output_size = 3 if len(sizes) == 3 else 4
    first_strides, pooling_counts = [], []
    for size in sizes:
        halving_count = max(math.ceil(math.log2((size + 1) / (max_output_size + 1))), 0)
        pooling_count = min(halving_count, 3 if halving_count <= 4 else 4)
        first_strides.append(2 ** (halving_count - pooling_count))
        pooling_counts.append(pooling_count)
    return [
        (
            tuple(first_strides) if block_index == 0 else (1,) * len(sizes),
            tuple(2 if block_index < count else 1 for count in pooling_counts),
        )
        for block_index in range(BLOCK_COUNT)
    ]


def _apply_head(x: KerasTensor, num_classes: int) -> KerasTensor:
    pooling_class = getattr(keras.layers, f"GlobalAveragePooling{len(x.shape) - 2}D")
    x = pooling_class(data_format="channels_last", dtype="float32", name="pool")(x)
    for index, (units, dropout_rate) in enumerate(HEAD_LAYERS, 1):
        x = make_batch_norm(f"head{index}_norm")(_apply_dense(x, units, f"head{index}"))
        x = keras.layers.ReLU(dtype="float32", name=f"head{index}_relu")(x)
        if dropout_rate:
            x = keras.layers.Dropout(dropout_rate, dtype="float32", name=f"head{index}_dropout")(x)
    return _apply_dense(x, num_classes, "logits")


def _apply_dense(x: KerasTensor, units: int, name: str) -> KerasTensor:
    return keras.layers.Dense(
        units,
        kernel_initializer=make_uniform_initializer(x.shape[-1]),
        bias_initializer=make_uniform_initializer(x.shape[-1]),
        dtype="float32",
        name=name,
    )(x)
