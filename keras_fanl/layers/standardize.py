"""Per-sample z-score normalisation."""

import keras
from keras import ops

from keras_fanl.types import Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class Standardize(keras.Layer):
    """Scales each sample to mean 0 and standard deviation 1, as MR images require."""

    def call(self, inputs: Tensor) -> Tensor:
        axes = tuple(range(1, len(inputs.shape)))
        centered = inputs - ops.mean(inputs, axes, keepdims=True)
        return centered * ops.rsqrt(ops.mean(ops.square(centered), axes, keepdims=True) + 1e-12)
