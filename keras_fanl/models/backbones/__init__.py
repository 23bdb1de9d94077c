"""Open pretrained feature extractors by name, from each supported source."""

import difflib
from pathlib import Path

import keras

from keras_fanl.graph.cloning import clone_with_weights
from keras_fanl.graph.hub_encoders import is_hub_object
from keras_fanl.graph.traversal import is_graph
from keras_fanl.models.backbones import applications, checkpoints
from keras_fanl.models.backbones.base import IMAGENET, INCEPTION, Backbone
from keras_fanl_runtime.errors import InputError


def open_backbone(source: str | keras.Model, weights: str = "pretrained") -> Backbone:
    """Validate `source`, and describe the backbone that it denotes.

    Args:
        source: A `keras.applications` name, a KerasHub preset, a timm or Transformers repository on
            the Hugging Face Hub, a local directory of one of those, or a Keras model.
        weights: `"pretrained"`, `"random"` or the path of a weights file.

    Raises:
        InputError: If `source` or `weights` is unknown or unsupported, or cannot be downloaded.
    """
    if isinstance(source, keras.Model):
        return _open_model(source)
    if weights not in ("pretrained", "random") and not Path(weights).is_file():
        raise InputError(
            "`weights` must be 'pretrained', 'random' or the path of a file. "
            f"Received: weights={weights!r}"
        )
    constructors, name = applications.list_applications(), source.removeprefix("hf://")
    if name.lower() in constructors:
        return applications.open_application(constructors[name.lower()], weights)
    if is_local_directory(source):
        return checkpoints.open_directory(Path(source), weights)
    if "://" in name:
        return checkpoints.open_preset(name, weights)
    if name.count("/") == 1 and not name.startswith(("/", ".")):
        return checkpoints.open_repository(name, weights)
    presets = checkpoints.list_presets()
    if name in presets:
        return checkpoints.open_preset(name, weights)
    suggestions = ", ".join(difflib.get_close_matches(name.lower(), [*constructors, *presets]))
    hint = f" Similar names: {suggestions}." if suggestions else ""
    raise InputError(
        "`backbone` must be auto, none, a keras.applications name, a KerasHub preset, a repository "
        f"such as timm/resnet18.a1_in1k, or a directory.{hint} Received: backbone={source!r}"
    )


def is_local_directory(source: str) -> bool:
    """Return whether `open_backbone` reads `source` from the file system."""
    return Path(source).is_dir() and source.lower() not in applications.list_applications()


def _open_model(model: keras.Model) -> Backbone:
    shapes = [x.shape for x in model.inputs] if is_graph(model) else []
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise InputError(
            "`backbone` must be a Functional or built Sequential model with one input of shape "
            f"(batch, height, width, channels). Received: '{model.name}' with inputs {shapes}"
        )
    _, height, width, channel_count = shapes[0]
    if is_hub_object(model):
        preprocessing = IMAGENET
    else:
        preprocessing = applications.find_application_preprocessing(model) or INCEPTION
    return Backbone(
        lambda _: clone_with_weights(model),
        preprocessing,
        fixed_size=(height, width) if height and width else None,
        channel_count=channel_count,
    )
