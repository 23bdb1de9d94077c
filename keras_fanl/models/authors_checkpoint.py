"""Load the checkpoint that the paper's authors released."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_fanl.models.fanl_cnn import FANLCNN
from keras_fanl.models.torchscript import read_state_dict
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import read_npz

SHA256 = "296fa5fe7b0e9be596874f54cb4bf04b0bd5ecf15e5e9e7336225cc37e2bffed"

# Each table maps Keras attribute names to PyTorch state dict names.
FANL_MODULE_NAMES = {
    "sigma_hidden": "sigma_generator.0",
    "sigma_output": "sigma_generator.2",
    "feature_encoder": "weight_generator.feature_encoder",
    "stats_encoder": "weight_generator.stats_encoder",
    "fusion_hidden": "weight_generator.weight_generator.0",
    "fusion_output": "weight_generator.weight_generator.3",
    "channel_hidden": "channel_attention.0",
    "channel_output": "channel_attention.3",
    "spatial_conv": "spatial_attention.0",
    "guide_conv": "external_guide.0",
}
LINEAR_NAMES = {"kernel": "weight", "bias": "bias"}
BATCH_NORM_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def load_authors_checkpoint(path: str | os.PathLike[str], guidance: bool = True) -> keras.Model:
    """Build FANL-CNN with the authors' PathMNIST weights, read from a local file.

    Args:
        path: The released `adaptive_fanl_traced.pt`, or its state dict as an `.npz` file.
        guidance: Whether to apply guidance. The released file skips it, although its weights
            were trained with it; `False` reproduces that file's outputs.

    Returns:
        A Functional model from images of shape (B, 28, 28, 3) in [−1, 1] to logits (B, 9).

    Raises:
        InputError: If a `.pt` file's SHA-256 differs from the released file's, or the state dict
            lacks a weight or has one of another shape.
    """
    path = Path(path)
    state_dict = read_npz(path) if path.suffix.lower() == ".npz" else _read_torchscript(path)
    model = FANLCNN((28, 28, 3), 9, guidance=guidance)
    for variable, key in _iter_variable_keys(model):
        if key not in state_dict:
            raise InputError(
                f"`path` must be the authors' state dict, with the key '{key}'. "
                f"Received: path={path}"
            )
        value = state_dict[key]
        if variable.name == "centers":
            value = value.ravel()
        elif value.ndim > 1:  # (out, in, *kernel_size) → (*kernel_size, in, out)
            value = np.moveaxis(value, (0, 1), (-1, -2))
        if value.shape != tuple(variable.shape):
            raise InputError(
                f"'{key}' in {path} must convert to the Keras shape {tuple(variable.shape)}. "
                f"Received: shape={state_dict[key].shape}"
            )
        variable.assign(value)
    return model


def _read_torchscript(path: Path) -> dict[str, np.ndarray]:
    content = path.read_bytes()  # Read once, so that the parsed bytes are the hashed bytes.
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise InputError(
            f"`path` must be the authors' released file, with SHA-256 {SHA256}. "
            f"Received: path={path}"
        )
    return read_state_dict(content)


def _iter_variable_keys(model: keras.Model) -> Iterator[tuple[keras.Variable, str]]:
    """Yield each variable of `model` with its key in the state dict."""
    modules = [(model.get_layer("logits"), "classifier.11", LINEAR_NAMES)]
    for index in range(1, 6):
        block, fanl = model.get_layer(f"block{index}"), model.get_layer(f"fanl{index}")
        yield fanl.centers, f"afanl{index}.cluster_centers"
        yield fanl.temperature, f"afanl{index}.weight_generator.temperature"
        modules.append((block, f"conv{index}.0", LINEAR_NAMES))
        modules.append((block, f"conv{index}.1", BATCH_NORM_NAMES))
        for keras_name, torch_name in FANL_MODULE_NAMES.items():
            if sublayer := getattr(fanl, keras_name, None):
                modules.append((sublayer, f"afanl{index}.{torch_name}", LINEAR_NAMES))
    for index in range(3):
        dense, norm = model.get_layer(f"head{index + 1}"), model.get_layer(f"head{index + 1}_norm")
        modules.append((dense, f"classifier.{4 * index}", LINEAR_NAMES))
        modules.append((norm, f"classifier.{4 * index + 1}", BATCH_NORM_NAMES))
    for layer, prefix, names in modules:
        for keras_name, torch_name in names.items():
            yield getattr(layer, keras_name), f"{prefix}.{torch_name}"
