"""Run a model on NumPy arrays in batches."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

MAX_BATCH_VALUES = 2**22


def get_inference_batch_size(input_shape: Iterable[int]) -> int:
    """Return the largest batch size, up to 256, with at most `MAX_BATCH_VALUES` input values."""
    return max(min(256, MAX_BATCH_VALUES // math.prod(input_shape)), 1)


def run_model(
    model: keras.Model, images: Any, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Any:
    """Return the outputs of `model` for `images` (N, *input_shape), as NumPy arrays.

    One batch at a time passes through `transform` and is converted to float32. Batches are padded
    to one of three sizes, because each new size triggers a compilation. The smallest is 2: with
    oneDNN on an AVX2 processor, TensorFlow takes ten times as long for one image as for two.
    """
    sizes = (2, 32, get_inference_batch_size(images.shape[1:]))
    batch_size = min(size for size in sizes if size >= min(len(images), sizes[-1]))
    batch_outputs = []
    for start in range(0, len(images), batch_size):
        batch = transform(images[start : start + batch_size]).astype("float32", order="C")
        if len(batch) < batch_size:
            batch = np.resize(batch, (batch_size, *batch.shape[1:]))
        batch_outputs.append(model.predict_on_batch(batch))
    return keras.tree.map_structure(
        lambda *arrays: np.concatenate(arrays)[: len(images)], *batch_outputs
    )


class FunctionModel(keras.Model):
    """Wraps `function(images)` as a model, so that the backend compiles it.

    Args:
        model: The model whose variables `function` uses.
        function: A function of one batch of tensors.
    """

    def __init__(self, model: keras.Model, function: Callable[[Any], Any]) -> None:
        super().__init__(dtype="float32")
        self.model, self.function = model, function
        self.built = True

    def call(self, images: Any) -> Any:
        return self.function(images)
