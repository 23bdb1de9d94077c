"""The intermediate tensors of a model's FANL layers."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import jit_if_jax
from keras_fanl.graph.runner import FunctionModel, get_inference_batch_size, run_model
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL, Views
from keras_fanl.layers.recording import record_details
from keras_fanl.types import Tensor
from keras_fanl_runtime.errors import InputError

type Details = dict[str, dict[str, Any]]


def explain(model: keras.Model, images: np.ndarray) -> Details:
    """Return the intermediate tensors of each FANL layer in a model, which is not modified.

    Args:
        model: A built model with one input. Nested and subclassed models are searched too.
        images: A batch of model inputs, (N, *input_shape).

    Returns:
        For each layer's path (`outer/inner` if nested), the arrays that `FANL` returns with
        `return_details=True`.

    Raises:
        InputError: If `model` contains no FANL layer.

    Example:
        ```python
        details = keras_fanl.explain(model, images)
        gates = details["fanl1"]["channel_attention"]  # (N, channels)
        ```
    """
    if not find_layers(model, FANL, sublayers=True):
        raise InputError(f"`model` must contain a FANL layer. Received: '{model.name}' with none")
    images = np.asarray(images)
    batch_size = get_inference_batch_size(images.shape[1:])
    # JAX sorts the keys of a plain dict, which would lose the order of the layers.
    compute = jit_if_jax(lambda batch: OrderedDict(compute_details(model, batch)))
    batch_details = []
    for start in range(0, len(images), batch_size):
        details = compute(images[start : start + batch_size].astype("float32"))
        batch_details.append(keras.tree.map_structure(ops.convert_to_numpy, details))
    return dict(keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *batch_details))


def compute_details(model: keras.Model, images: Tensor) -> Details:
    """Return what `explain` does for one batch, as backend tensors. It can be compiled."""
    paths = {id(layer): path for path, layer in find_layers(model, FANL, sublayers=True).items()}
    inputs = images
    if isinstance(getattr(model, "input", None), dict) and not isinstance(images, dict):
        inputs = dict.fromkeys(model.input, images)  # As in KerasHub's DINOv2
    with record_details() as recording:
        model(inputs, training=False)
    details: Details = {}
    for layer, tensors in recording:
        if path := paths.get(id(layer)):  # A shared layer gets one entry for each call.
            details[f"{path}#{len(details) + 1}" if path in details else path] = tensors
    if find_layers(model, Views):  # The untransformed view comes first.
        return keras.tree.map_structure(lambda x: x[: ops.shape(images)[0]], details)
    return details


def make_layer_summarizer(model: keras.Model) -> Callable[[np.ndarray], Details]:
    """Return a compiled function from images to per-image means of each FANL layer's details.

    The keys are `pi` (N,), `sigma` (N,) and `fusion_weights` (N, 3).
    """

    def summarize_details(images: Tensor) -> Details:
        return {
            path: {
                "pi": ops.mean(details["hesitation"], (1, 2)),
                "sigma": ops.mean(details["sigma"], 1),
                "fusion_weights": details["fusion_weights"],
            }
            for path, details in compute_details(model, images).items()
        }

    if not find_layers(model, FANL, sublayers=True):
        return lambda images: {}
    summarizer = FunctionModel(model, summarize_details)
    return lambda images: run_model(summarizer, images)
