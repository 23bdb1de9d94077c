"""Backbones from `keras.applications`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.models.backbones.base import (
    BUILT_IN,
    CAFFE,
    IMAGENET,
    INCEPTION,
    MIN_IMAGE_SIZE,
    Backbone,
    ImageShape,
    Preprocessing,
)

# Keyed by the module of `keras.applications` that defines the model.
PREPROCESSING_BY_FAMILY = {
    "convnext": BUILT_IN,
    "densenet": IMAGENET,
    "efficientnet": BUILT_IN,
    "efficientnet_v2": BUILT_IN,
    "inception_resnet_v2": INCEPTION,
    "inception_v3": INCEPTION,
    "mobilenet": INCEPTION,
    "mobilenet_v2": INCEPTION,
    "mobilenet_v3": BUILT_IN,
    "nasnet": INCEPTION,
    "resnet": CAFFE,
    "resnet_v2": INCEPTION,
    "vgg16": CAFFE,
    "vgg19": CAFFE,
    "xception": INCEPTION,
}
# Unpadded convolutions shrink these families' maps. From these sizes, the last is at least 2×2.
MIN_SIZE_BY_FAMILY = {"inception_resnet_v2": 107, "inception_v3": 107, "xception": 71}


def list_applications() -> dict[str, Callable[..., keras.Model]]:
    """Return each `keras.applications` constructor by its lowercase name."""
    return {
        name.lower(): constructor
        for name, constructor in vars(keras.applications).items()
        if _get_family(constructor) in PREPROCESSING_BY_FAMILY
    }


def open_application(constructor: Callable[..., keras.Model], weights: str) -> Backbone:
    """Describe the model of `constructor`, with `"pretrained"` or `"random"` weights or a file."""
    family = _get_family(constructor)
    source = {"pretrained": "imagenet", "random": None}.get(weights, weights)
    return Backbone(
        partial(_build_application, constructor, source),
        PREPROCESSING_BY_FAMILY[family],
        MIN_SIZE_BY_FAMILY.get(family, MIN_IMAGE_SIZE),
    )


def find_application_preprocessing(model: keras.Model) -> Preprocessing | None:
    """Return the preprocessing of the application whose default name `model` has, if any."""
    name = "".join(filter(str.isalnum, model.name.lower()))
    applications = list_applications()
    matches = [key for key in applications if name.startswith(key)]
    if not matches:
        return None
    return PREPROCESSING_BY_FAMILY[_get_family(applications[max(matches, key=len)])]


def _get_family(constructor: object) -> str:
    return getattr(constructor, "__module__", "").rpartition(".")[2]


def _build_application(
    constructor: Callable[..., keras.Model], weights: str | None, input_shape: ImageShape
) -> keras.Model:
    model = constructor(include_top=False, weights=weights, input_shape=input_shape)
    if _get_family(constructor) == "efficientnet" and weights not in (None, "imagenet"):
        return rewrite_graph(model, _complete_normalization)
    return model


def _complete_normalization(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Add the rescaling that Keras's EfficientNet omits when the same weights come from a file."""
    outputs = operation(*args, **kwargs)
    if isinstance(operation, keras.layers.Normalization):
        return keras.layers.Rescaling([(std / 255) ** -0.5 for std in IMAGENET.std])(outputs)
    return outputs
