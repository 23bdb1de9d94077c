"""Test-time augmentation with flips and 90° rotations."""

import math
from typing import Any

import keras
from keras import ops

from keras_fanl.layers._ops import get_spatial_axes, reduce_mean
from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class Views(keras.Layer):
    """Concatenates `count` augmented copies of a batch along the batch axis, the original first.

    The copies flip the last spatial axis, then the preceding one, and so on. After all
    combinations of flips, the last two spatial axes are transposed.

    Args:
        count: The number of copies, a power of 2. A square image has at most 8.
    """

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def call(self, inputs: Tensor) -> Tensor:
        views, axes = [inputs], get_spatial_axes(inputs)
        flip_count = int(math.log2(self.count))
        for axis in axes[::-1][:flip_count]:
            views += [ops.flip(view, axis) for view in views]
        if len(views) < self.count:
            views += [ops.swapaxes(view, axes[-2], axes[-1]) for view in views]
        return ops.concatenate(views)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (None, *inputs_shape[1:])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count}


@keras.saving.register_keras_serializable("keras_fanl")
class Pool(keras.Layer):
    """Averages channels-last tensors over space and augmented copies, and concatenates them.

    The input is a list of (`views`·B, *spatial, C_i) tensors, and the output has shape (B, ΣC_i).

    Args:
        views: The `count` of the `Views` layer that produced the batch.
    """

    def __init__(self, views: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.views = views

    def call(self, inputs: list[Tensor]) -> Tensor:
        means = [reduce_mean(x, axes) if (axes := get_spatial_axes(x)) else x for x in inputs]
        features = ops.concatenate(means, axis=-1)
        if self.views == 1:
            return features
        return reduce_mean(ops.reshape(features, (self.views, -1, features.shape[-1])), 0)

    def compute_output_shape(self, inputs_shape: list[Shape]) -> Shape:
        return (None, sum(shape[-1] for shape in inputs_shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "views": self.views}
