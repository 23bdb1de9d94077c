"""Operations on channels-last feature maps."""

import math
from typing import Any

import keras
from keras import ops

from keras_fanl.types import Tensor

MIN_GATHERED_POSITIONS = 512


def reduce_mean(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    """Compute `ops.mean`, with a gradient that divides the reduced tensor instead of `x`."""
    sizes = [x.shape[index] for index in ((axis,) if isinstance(axis, int) else axis)]
    if not all(isinstance(size, int) for size in sizes):
        return ops.mean(x, axis)
    return ops.sum(x, axis) * (1 / math.prod(sizes))


def reduce_max(x: Tensor, axis: int | tuple[int, ...], training: bool | None) -> Tensor:
    """Compute `ops.max`, with a gradient that tolerates rounding errors if `training` is set.

    The stock gradient divides by the number of values that equal the maximum. XLA may compute `x`
    twice with different rounding, in which case that number is 0. Torch does not use XLA, and
    `torch.compile` cannot trace a custom gradient.
    """
    if x.shape[0] == 0:  # `ops.max` rejects an empty batch on TensorFlow and torch.
        return ops.sum(x, axis)
    if training and axis == get_spatial_axes(x) and _is_large_map(x):
        return _gather_spatial_max(x)
    if not training or keras.backend.backend() == "torch":
        return ops.max(x, axis)

    @ops.custom_gradient
    def compute_max(x: Tensor) -> tuple[Tensor, Any]:
        maximum = ops.max(x, axis, keepdims=True)

        def compute_gradient(upstream: Tensor) -> Tensor:
            is_maximum = ops.cast(x >= maximum - 1e-6 * ops.abs(maximum), x.dtype)
            tie_count = ops.maximum(ops.sum(is_maximum, axis), 1.0)
            return is_maximum * ops.expand_dims(upstream / tie_count, axis)

        return ops.squeeze(maximum, axis), compute_gradient

    return compute_max(x)


def _is_large_map(x: Tensor) -> bool:
    sizes = x.shape[1:-1]
    is_static = all(isinstance(size, int) for size in sizes)
    return is_static and len(sizes) > 1 and math.prod(sizes) >= MIN_GATHERED_POSITIONS


def _gather_spatial_max(x: Tensor) -> Tensor:
    """Return each channel's maximum by its index, so that the gradient does not read `x`.

    `ops.argmax` is slow, so it only finds the column among the columns' maxima, and then the row
    within that column. Of equal maxima, one receives the whole gradient.
    """
    height, channel_count, row_size = x.shape[1], x.shape[-1], math.prod(x.shape[2:])
    constant = ops.reshape(ops.stop_gradient(x), (-1, height, row_size))
    column_maxima = ops.reshape(
        ops.max(constant, 1), (-1, row_size // channel_count, channel_count)
    )
    sample_offsets = ops.arange(ops.shape(x)[0], dtype="int32")[:, None] * (height * row_size)
    starts = ops.argmax(column_maxima, 1) * channel_count + ops.arange(channel_count, dtype="int32")
    starts = starts + sample_offsets  # The flat index of each column's first value, (B, C)
    row_offsets = ops.arange(height, dtype="int32")[:, None] * row_size
    columns = ops.take(ops.reshape(constant, (-1,)), starts[:, None] + row_offsets, axis=0)
    return ops.take(ops.reshape(x, (-1,)), starts + ops.argmax(columns, 1) * row_size, axis=0)


def round_up_to_odd(size: int) -> int:
    """Return the smallest odd number that is at least `size`."""
    return size if size % 2 else size + 1


def get_spatial_axes(x: Tensor) -> tuple[int, ...]:
    """Return the spatial axes of a channels-last tensor."""
    return tuple(range(1, len(x.shape) - 1))


def expand_channel_gate(gate: Tensor, features: Tensor) -> Tensor:
    """Reshape a (B, C) gate to (B, 1, ..., 1, C), so that it broadcasts against `features`."""
    return ops.reshape(gate, (-1, *(1 for _ in get_spatial_axes(features)), gate.shape[-1]))


def resize_map(values: Tensor, features: Tensor) -> Tensor:
    """Resize a (B, *spatial) map linearly to the spatial shape of `features`, axis by axis."""
    for axis in get_spatial_axes(features):
        if values.shape[axis] is not None and values.shape[axis] == features.shape[axis]:
            continue
        shape, size = ops.shape(values), ops.shape(features)[axis]
        outer_size, inner_size = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])
        rows = ops.reshape(values, (-1, outer_size, shape[axis], inner_size))
        rows = ops.image.resize(
            rows, (outer_size, size), antialias=False, data_format="channels_last"
        )
        values = ops.reshape(rows, (-1, *shape[1:axis], size, *shape[axis + 1 :]))
    return values
