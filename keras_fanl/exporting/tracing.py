"""Trace a Keras model as a TensorFlow graph without variables."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

type ServingFunction = Callable[[Any], dict[str, Any]]


def trace_with_constants(
    serve: ServingFunction, model: keras.Model, signature: tf.TensorSpec
) -> tf.types.experimental.ConcreteFunction:
    """Trace `serve`, which calls `model`. Freezing the variables afterwards takes much longer."""
    values = [(variable, variable.numpy()) for variable in model.variables]

    @tf.function(autograph=False)
    def serve_with_constants(images: Any) -> dict[str, Any]:
        with keras.StatelessScope(values):
            return serve(images)

    return serve_with_constants.get_concrete_function(signature)
