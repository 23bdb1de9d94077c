"""Antialiased resizing that every backend and export format computes identically."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class Resample(keras.Layer):
    """Resizes channels-last images of a static size with Pillow's antialiased bilinear filter.

    It is two matrix products. `keras.layers.Resizing(antialias=True)` cannot be exported to ONNX.

    Args:
        size: The (height, width) of the output.
    """

    def __init__(self, size: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = tuple(size)

    def call(self, inputs: Tensor) -> Tensor:
        _, height, width, channel_count = inputs.shape
        row_filter = ops.cast(_make_filter(height, self.size[0]), self.compute_dtype)
        column_filter = ops.cast(_make_filter(width, self.size[1]), self.compute_dtype)
        planes = ops.transpose(inputs, (0, 3, 1, 2))
        planes = ops.matmul(ops.reshape(planes, (-1, width)), ops.transpose(column_filter))
        planes = ops.matmul(row_filter, ops.reshape(planes, (-1, height, self.size[1])))
        return ops.transpose(ops.reshape(planes, (-1, channel_count, *self.size)), (0, 2, 3, 1))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], *self.size, inputs_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}


def _make_filter(input_size: int, output_size: int) -> np.ndarray:
    """Return the triangle filter's weights, of shape (output_size, input_size)."""
    scale = input_size / output_size
    centers = (np.arange(output_size) + 0.5) * scale
    distances = np.abs(np.arange(input_size) + 0.5 - centers[:, None])
    weights = np.maximum(1 - distances / max(scale, 1), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype("float32")
