"""Log the state of a model's FANL layers to TensorBoard."""

import os
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.callbacks.rendering import render_inputs, render_maps, render_matrix
from keras_fanl.callbacks.summary_writer import SummaryWriter
from keras_fanl.explainability import Details, compute_details
from keras_fanl.graph.runner import FunctionModel, get_inference_batch_size
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl_runtime.errors import InputError

GATES = ("channel", "spatial", "guide")


class FANLTensorBoard(keras.callbacks.Callback):
    """Logs the metrics and the state of every FANL layer to TensorBoard after each epoch.

    It works with Functional, Sequential and subclassed models on every backend, and requires the
    `tensorboard` package but not TensorFlow. The step is the number of completed epochs.

    For a layer at path `NAME`, the scalars are means over `images`:

    - `NAME/alpha`, `NAME/beta`, `NAME/gamma`: the fusion weights.
    - `NAME/sigma`, `NAME/pi`: the cluster width and the hesitation.
    - `NAME/center1` to `NAME/centerK`: the cluster centers.
    - `NAME/channel_gate_std`, `NAME/spatial_gate_std`, `NAME/guide_gate_std`: each gate's
      standard deviation across `images`. A value near 0 means that the gate ignores its input.

    The images are `NAME/channel_attention`, `NAME/spatial_attention` and `NAME/guide_attention`.
    A metric such as `loss` is logged as `loss/train` and `loss/val`.

    Args:
        log_dir: The directory for the event files.
        images: A fixed batch of model inputs, of shape (N, *input_shape), or a dict or list of
            such arrays for a model with several inputs. About 32 validation samples suffice.

    Raises:
        InputError: If `images` is not a non-empty batch of arrays.

    Example:
        ```python
        callback = keras_fanl.callbacks.FANLTensorBoard("logs", val_images[:32])
        model.fit(train_images, train_labels, epochs=10, callbacks=[callback])
        ```
    """

    def __init__(self, log_dir: str | os.PathLike[str], images: Any) -> None:
        super().__init__()
        self.log_dir = log_dir
        self.images = _convert_batch(images)
        self._writer: SummaryWriter | None = None
        self._summarizer: keras.Model | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._release_resources()  # A previous `fit` may have ended with an exception.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        step = epoch + 1
        if self._writer is None:
            self._writer = SummaryWriter(self.log_dir)
            if (thumbnails := render_inputs(self.images)) is not None:
                self._writer.write_image("inputs", thumbnails, step)
        self._writer.write_scalars(_get_metric_scalars(logs or {}), step)
        # On JAX, reading `self.model` also copies the training state back to the variables.
        if layers := find_layers(self.model, FANL, sublayers=True):
            for name, details in self._compute_summaries().items():
                layer = layers[name.partition("#")[0]]  # "#" numbers the calls of a shared layer.
                scalars = _compute_layer_scalars(layer, details)
                self._writer.write_scalars({f"{name}/{k}": v for k, v in scalars.items()}, step)
                for key, pixels in _render_gates(layer, details).items():
                    self._writer.write_image(f"{name}/{key}", pixels, step)
        self._writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        self._release_resources()

    def _release_resources(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = self._summarizer = None

    def _compute_summaries(self) -> Details:
        if self._summarizer is None:
            self._summarizer = _build_summarizer(self.model)
        inputs = self.images
        if hasattr(self.model, "preprocess_samples"):  # A KerasHub task preprocesses in `fit`.
            inputs = _convert_batch(self.model.preprocess_samples(inputs))
        arrays = keras.tree.flatten(inputs)
        batch_size = min(get_inference_batch_size(array.shape[1:]) for array in arrays)
        summaries = []
        for start in range(0, len(arrays[0]), batch_size):
            batch = [array[start : start + batch_size] for array in arrays]
            summaries.append(
                self._summarizer.predict_on_batch(keras.tree.pack_sequence_as(inputs, batch))
            )
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *summaries)


def _convert_batch(images: Any) -> Any:
    """Return `images` as NumPy arrays, after checking that they form one non-empty batch."""
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(images)]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1 or shapes[0][0] == 0:
        raise InputError(
            "`images` must be a non-empty array, or a dict or list of arrays of equal length. "
            f"Received: images of type {type(images).__name__} with shapes {shapes[:5]}"
        )
    return keras.tree.map_structure(ops.convert_to_numpy, images)


def _build_summarizer(model: keras.Model) -> keras.Model:
    """Return a model that computes the details of each FANL layer, reduced to what is logged."""

    def summarize_details(inputs: Any) -> Details:
        return {
            name: {
                "fusion_weights": details["fusion_weights"],
                "sigma": details["sigma"],
                "pi": ops.mean(details["hesitation"], axis=(1, 2)),
                **{key: value for key, value in details.items() if key.endswith("_attention")},
            }
            for name, details in compute_details(model, inputs).items()
        }

    summarizer = FunctionModel(model, summarize_details)
    summarizer.run_eagerly = model.run_eagerly
    return summarizer


def _get_metric_scalars(logs: dict[str, Any]) -> dict[str, float]:
    scalars = {}
    for name, value in logs.items():
        if isinstance(value, Real):  # Per-class metrics are arrays.
            split = "val" if name.startswith("val_") else "train"
            tag = name if name == "learning_rate" else f"{name.removeprefix('val_')}/{split}"
            scalars[tag] = float(value)
    return scalars


def _compute_layer_scalars(layer: FANL, details: dict[str, np.ndarray]) -> dict[str, float]:
    fusion_weights = details["fusion_weights"].mean(axis=0)
    scalars = dict(zip(("alpha", "beta", "gamma"), fusion_weights, strict=True))
    scalars |= {"sigma": details["sigma"].mean(), "pi": details["pi"].mean()}
    scalars |= {f"center{k}": center for k, center in enumerate(layer.centers.numpy(), 1)}
    for gate in GATES:
        values = details.get(f"{gate}_attention", ())
        if len(values) > 1:
            scalars[f"{gate}_gate_std"] = np.std(values, axis=0).mean()
    return {name: float(value) for name, value in scalars.items()}


def _render_gates(layer: FANL, details: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    images = {"channel_attention": render_matrix(details["channel_attention"])}
    for key in "spatial_attention", "guide_attention":
        if key in details:
            images[key] = render_maps(details[key].squeeze(layer.channel_axis))
    return images
