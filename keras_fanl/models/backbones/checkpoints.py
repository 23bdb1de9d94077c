"""Backbones from timm and Transformers checkpoints and from KerasHub presets."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from keras_fanl.graph.cloning import clone_layer
from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.models.backbones.base import (
    IMAGENET,
    Backbone,
    DownloadError,
    ImageShape,
    Preprocessing,
)
from keras_fanl.models.backbones.convnext import ARCHITECTURE_PATTERN, build_convnext
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import read_json

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
PREPROCESSOR_FILE = "preprocessor_config.json"
# The architectures that KerasHub converts
TIMM_PREFIXES = ("resnet", "efficientnet", "mobilenet", "densenet", "csp", "dark", "hgnetv2", "vgg")
FIXED_SIZE_TYPES = ("vit", "deit", "swin")
ANY_SIZE_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
TIMM_RESNET_PATTERN = re.compile(r"timm/(resnet\d+)\.\w+")


def open_repository(name: str, weights: str) -> Backbone:
    """Describe the repository `name` on the Hugging Face Hub, and download its files.

    Args:
        name: Such as `timm/resnet18.a1_in1k` or `facebook/dinov2-small`.
        weights: `"pretrained"`, `"random"` or the path of a safetensors file.

    Raises:
        DownloadError: If a file is neither cached nor available.
        InputError: If the architecture is unsupported.
    """
    if weights != "pretrained" and (match := TIMM_RESNET_PATTERN.fullmatch(name)):
        config: dict[str, Any] = {"architecture": match[1]}  # These need no download.
    else:
        config = read_json(_download_file(name, CONFIG_FILE))
    if "registered_name" in config:
        return open_preset(f"hf://{name}", weights)
    _check_architecture(name, config)
    preprocessor = {}
    if "model_type" in config:
        preprocessor = read_json(_download_file(name, PREPROCESSOR_FILE))
    if weights == "pretrained":
        weights = str(_download_file(name, WEIGHTS_FILE))
    return _open_checkpoint(config, preprocessor, weights)


def open_directory(directory: Path, weights: str) -> Backbone:
    """Describe a local copy of a repository or of a preset. See `open_repository`."""
    expected_files = [CONFIG_FILE]
    config = read_json(directory / CONFIG_FILE) if (directory / CONFIG_FILE).is_file() else {}
    if "registered_name" in config:
        return open_preset(str(directory), weights)
    if weights == "pretrained":
        expected_files.append(WEIGHTS_FILE)
        weights = str(directory / WEIGHTS_FILE)
    if "model_type" in config:
        expected_files.append(PREPROCESSOR_FILE)
    if missing := [name for name in expected_files if not (directory / name).is_file()]:
        raise InputError(
            f"A `backbone` directory must contain {' and '.join(missing)}. "
            f"Received: backbone='{directory}'"
        )
    _check_architecture(str(directory), config)
    preprocessor = read_json(directory / PREPROCESSOR_FILE) if "model_type" in config else {}
    return _open_checkpoint(config, preprocessor, weights)


def list_presets() -> list[str]:
    """Return the names of KerasHub's built-in backbone presets."""
    return list(_import_keras_hub().models.Backbone.presets)


def open_preset(preset: str, weights: str) -> Backbone:
    """Describe a KerasHub preset. `weights` may be the path of a Keras weights file."""
    keras_hub = _import_keras_hub()
    load_preset = partial(keras_hub.models.Backbone.from_preset, preset)
    try:
        config = load_preset(load_weights=False).get_config()
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except Exception as error:  # Each download client raises its own exception types.
        raise DownloadError(
            f"Could not load the image backbone {preset}: {summarize_error(error)}"
        ) from error
    shape_key = "input_shape" if "input_shape" in config else "image_shape"

    def build_model(input_shape: ImageShape) -> keras.Model:
        model = load_preset(load_weights=weights == "pretrained", **{shape_key: input_shape})
        if weights not in ("pretrained", "random"):
            model.load_weights(weights)
        return model

    scale = np.broadcast_to(1.0 if converter.scale is None else converter.scale, 3)
    offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, 3)
    backbone = Backbone(build_model, Preprocessing(tuple(-offset / scale), tuple(1 / scale)))
    if "num_register_tokens" in config:  # DINOv2 and DINOv3 interpolate their positions.
        return backbone._replace(patch_size=config["patch_size"])
    if "patch_size" in config:
        return backbone._replace(fixed_size=tuple(config[shape_key][:2]))
    return backbone


def summarize_error(error: Exception) -> str:
    """Return the first line of another library's error message."""
    return str(error).strip().partition("\n")[0][:300]


def _check_architecture(name: str, config: dict[str, Any]) -> None:
    architecture = str(config.get("model_type") or config.get("architecture"))
    if "model_type" in config:
        is_supported = architecture in (*FIXED_SIZE_TYPES, *ANY_SIZE_TYPES)
    else:
        is_convnext = bool(ARCHITECTURE_PATTERN.fullmatch(architecture))
        is_supported = is_convnext or architecture.startswith(TIMM_PREFIXES)
    if not is_supported:
        raise InputError(
            f"`backbone` must be one of timm's convnext, {', '.join(TIMM_PREFIXES)} or of "
            f"Transformers' {', '.join(FIXED_SIZE_TYPES + ANY_SIZE_TYPES)}. "
            f"Received: backbone={name!r} with architecture {architecture!r}"
        )


def _open_checkpoint(
    config: dict[str, Any], preprocessor: dict[str, Any], weights: str
) -> Backbone:
    statistics = config.get("pretrained_cfg", {})
    mean = preprocessor.get("image_mean") or statistics.get("mean")
    std = preprocessor.get("image_std") or statistics.get("std")
    preprocessing = IMAGENET
    if mean and std:
        preprocessing = Preprocessing(tuple(np.multiply(mean, 255)), tuple(np.multiply(std, 255)))
    if ARCHITECTURE_PATTERN.fullmatch(config.get("architecture", "")):
        if weights == "random":
            raise InputError(
                "`weights` must be 'pretrained' or a file for a timm ConvNeXt. "
                "Received: weights='random'"
            )
        return Backbone(partial(_load_convnext, weights), preprocessing)
    backbone = Backbone(partial(_convert_checkpoint, config, weights), preprocessing)
    if config.get("model_type") in FIXED_SIZE_TYPES:
        return backbone._replace(fixed_size=(config["image_size"],) * 2)
    return backbone._replace(patch_size=config.get("patch_size"))


def _load_convnext(weights: str, input_shape: ImageShape) -> keras.Model:
    return build_convnext(safetensors.numpy.load_file(weights), input_shape)


def _convert_checkpoint(config: dict[str, Any], weights: str, shape: ImageShape) -> keras.Model:
    """Load a checkpoint through KerasHub, which reads a directory with fixed file names."""
    architecture = config.get("architecture", "")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, CONFIG_FILE).write_text(json.dumps(config))
        if weights != "random":
            # KerasHub's HGNetV2 has scalars where timm has vectors of size 1.
            tensors = safetensors.numpy.load_file(weights).items()
            squeezed = {key: x.reshape(()) if ".lab." in key else x for key, x in tensors}
            safetensors.numpy.save_file(squeezed, Path(directory, WEIGHTS_FILE))
        model = _import_keras_hub().models.Backbone.from_preset(
            directory,
            load_weights=weights != "random",
            **{"input_shape" if "efficientnet" in architecture else "image_shape": shape},
        )
    return rewrite_graph(model, _pad_symmetrically) if "densenet" in architecture else model


def _pad_symmetrically(layer: Any, x: Any, **kwargs: Any) -> Any:
    """Pad as timm does. KerasHub's DenseNet stem has `padding="same"`, which shifts its output."""
    if getattr(layer, "padding", None) != "same" or max(layer.strides) == 1:
        return layer(x, **kwargs)
    window = getattr(layer, "kernel_size", None) or layer.pool_size
    unpadded = clone_layer(layer, padding="valid")
    outputs = unpadded(keras.layers.ZeroPadding2D(window[0] // 2)(x))
    unpadded.set_weights(layer.get_weights())
    return outputs


def _download_file(repository: str, filename: str) -> Path:
    try:
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # The HTTP client's exceptions share no base with the Hub's.
        raise DownloadError(
            f"Could not download {filename} of backbone {repository}: {summarize_error(error)} "
            "Check the name, or set `backbone` to a local directory."
        ) from error


def _import_keras_hub() -> Any:
    try:
        import keras_hub
    except ImportError as error:
        raise InputError("This backbone requires: pip install 'keras-fanl[hub]'") from error
    return keras_hub
