"""Initializers and sublayers with PyTorch's defaults, which the paper's models use."""

import random
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import is_torch_compiling
from keras_fanl.types import Shape, Tensor

# Batch normalisation
MOMENTUM = 0.9
EPSILON = 1e-5


@keras.saving.register_keras_serializable("keras_fanl")
class HostUniform(keras.initializers.RandomUniform):
    """Samples with NumPy, so that all backends get the same weights and JAX compiles nothing."""

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        values = np.random.default_rng(self.seed).uniform(self.minval, self.maxval, tuple(shape))
        return ops.convert_to_tensor(values.astype(dtype or keras.config.floatx()))


def make_uniform_initializer(fan_in: int) -> keras.Initializer:
    """Return PyTorch's default initializer for kernels and biases: uniform in ±1/√`fan_in`."""
    return HostUniform(-(fan_in**-0.5), fan_in**-0.5)


# `.keras` files key the sublayers in a list by class name, so this name cannot change.
class Dense(keras.layers.Dense):
    """A `Dense` sublayer of a gate, which `Model.quantize` leaves in floating point.

    Keras restores quantization from a layer's config, and sublayers have no saved config.
    """

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The gates of attention layers are not quantized.")


class Dropout(keras.layers.Dropout):
    """A `Dropout` sublayer that `torch.compile` traces without a graph break.

    A seed needs a `torch.Generator`, which cannot be traced. Compiled code therefore draws from
    torch's global generator.
    """

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        if training and is_torch_compiling():
            return keras.random.dropout(inputs, self.rate)
        return super().call(inputs, training=training)


def draw_dropout_seed() -> int:
    """Return a seed from the generator that `keras.utils.set_random_seed` seeds.

    An unseeded `Dropout` on torch draws its masks from global state, which checkpoints omit.
    """
    return random.randint(1, 10**9)


def make_batch_norm(
    name: str, dtype: Any = "float32", trainable: bool = True
) -> keras.layers.BatchNormalization:
    """Return an unbuilt `BatchNormalization` layer with PyTorch's momentum and epsilon."""
    return keras.layers.BatchNormalization(
        momentum=MOMENTUM, epsilon=EPSILON, dtype=dtype, trainable=trainable, name=name
    )
