"""Add preprocessing and output activations to a network."""

import keras

from keras_fanl.graph.rewriting import call_inline
from keras_fanl.layers import Pool, Standardize, Views
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.tasks import Task


def add_preprocessing(
    network: keras.Model, input_format: InputFormat, view_count: int = 1
) -> keras.Model:
    """Prepend the mapping from raw pixel values to [−1, 1] to `network`.

    Args:
        network: A model from images in [−1, 1] to logits.
        input_format: The units and range of the raw pixel values.
        view_count: The number of test-time augmentations whose logits are averaged.

    Returns:
        A Functional model from raw images to logits. It shares the layers of `network`.
    """
    low, high = input_format.pixel_range
    scale = 2 / (high - low)
    x = inputs = keras.Input(network.input_shape[1:], name="images")
    if input_format.units == "z-score":
        x = Standardize(dtype="float32", name="standardize")(x)
    if view_count > 1:
        x = Views(view_count, dtype="float32", name="views")(x)
    x = keras.layers.Rescaling(scale, -1 - low * scale, dtype="float32", name="rescale")(x)
    x = keras.layers.Activation("hard_tanh", dtype="float32", name="unit_range")(x)
    logits = call_inline(network, x)
    if view_count > 1:
        logits = Pool(view_count, dtype="float32", name="mean_logits")([logits])
    return keras.Model(inputs, logits)


def add_probabilities(model: keras.Model, task: str) -> keras.Model:
    """Append the output activation of `task` to `model`, which returns logits.

    Returns:
        A Functional model whose output is a dict of `logits` and `probabilities`, each of shape
        (B, classes). It has no uncertainty head.
    """
    activation = keras.layers.Activation(
        Task(task).activation, dtype="float32", name="probabilities"
    )
    outputs = {"logits": model.output, "probabilities": activation(model.output)}
    return keras.Model(model.input, outputs, name="classifier")
