"""Generated data, file writers and tensor conversions that the tests share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pydicom
import safetensors.numpy
from PIL import Image

import keras_fanl

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
# A spreadsheet formula, HTML and Matplotlib math: each must stay literal text.
CLASS_NAMES = ["=1+1", "<script>é</script>", "_costs $5 to $^"]


def to_numpy(tensors):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)


def to_tensor(values):
    return keras.ops.convert_to_tensor(values, "float32")


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def make_split(count, seed, shape=(12, 12, 3)):
    """Return images and labels of three classes whose brightness distributions overlap."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 3
    brightness = 88 + 40 * labels + rng.normal(0, 12, count)
    images = (brightness + rng.normal(0, 8, (count, *shape)).T).T
    return images.clip(0, 255).astype(np.uint8), labels


def write_npz(path, counts=(500, 400, 300), shape=(12, 12, 3), **overrides):
    arrays = {}
    for seed, (name, count) in enumerate(zip(("train", "val", "test"), counts, strict=True)):
        images, labels = make_split(count, seed, shape)
        arrays |= {f"{name}_images": images, f"{name}_labels": labels[:, None]}
    np.savez(path, **(arrays | overrides))
    return path


def make_dataset(shape=(8, 8), transform_labels=lambda labels: labels, **attributes):
    """Return a dataset with 65 training, 40 validation and 33 test images."""
    splits = [make_split(count, count, shape) for count in (65, 40, 33)]
    splits = [(images, transform_labels(labels)) for images, labels in splits]
    return keras_fanl.datasets.from_arrays(*splits, **attributes)


def train_minimal(data, out="out", **arguments):
    """Train a CNN without attention for one epoch, unless `arguments` override that.

    A single epoch runs eagerly, and a longer run is compiled.
    """
    arguments = {"epochs": 1, "attention": None, "verbose": False, **arguments}
    with run_eagerly(arguments["epochs"] == 1):
        return keras_fanl.train(data, out, **arguments)


def write_image(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def write_dicom(path, values, bits=8, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, "MONOCHROME2", bits)
    dataset.update(elements)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_convnext(directory, widths=(4, 8)):
    """Write a timm ConvNeXt checkpoint with one block in each stage, and return its directory."""
    shapes = {"stem.0": (widths[0], 3, 4, 4), "stem.1": (widths[0],)}
    weights = {}
    for stage, width in enumerate(widths):
        if stage:
            shapes[f"stages.{stage}.downsample.0"] = (widths[stage - 1],)
            shapes[f"stages.{stage}.downsample.1"] = (width, widths[stage - 1], 2, 2)
        block = f"stages.{stage}.blocks.0"
        shapes |= {f"{block}.conv_dw": (width, 1, 3, 3), f"{block}.norm": (width,)}
        shapes |= {f"{block}.mlp.fc1": (2 * width, width), f"{block}.mlp.fc2": (width, 2 * width)}
        weights[f"{block}.gamma"] = np.ones(width, "float32")
    for seed, (key, shape) in enumerate(shapes.items()):
        weights[f"{key}.weight"] = draw_normal(*shape, seed=seed) / 4 + (len(shape) == 1)
        weights[f"{key}.bias"] = draw_normal(shape[0], seed=seed + 100) / 2
    Path(directory).mkdir()
    Path(directory, "config.json").write_text('{"architecture": "convnext_atto"}')
    safetensors.numpy.save_file(weights, Path(directory, "model.safetensors"))
    return str(Path(directory).resolve())


def run_python(*arguments, backend=BACKEND, check=True):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert not (check and process.returncode), process.stdout[-6000:] + process.stderr[-3000:]
    return process


@contextmanager
def run_eagerly(enabled=True):
    """Skip TensorFlow's tracing, which takes longer than a training run of a few steps."""
    if BACKEND != "tensorflow":
        yield
        return
    import tensorflow as tf

    previous = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(enabled)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(previous)
