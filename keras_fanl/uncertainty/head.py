"""Attach a fitted uncertainty head to a trained classifier."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_fanl.datasets import Split
from keras_fanl.datasets.iterables import from_iterables
from keras_fanl.graph.runner import run_model
from keras_fanl.uncertainty.fitting import Head, fit_head
from keras_fanl.uncertainty.probing import (
    Features,
    build_extractor,
    convert_to_logits,
    extract_features,
    get_stage_widths,
    make_unique_name,
    resolve_from_logits,
    trace_classifier,
)
from keras_fanl_runtime.arrays import Images, LazyRows
from keras_fanl_runtime.errors import InputError

MAX_FITTING_IMAGES = 20_000


@dataclass(frozen=True)
class Classifier:
    """A model with an uncertainty head, and what fitting the head has computed.

    Attributes:
        model: The Functional model from images to a dict of outputs.
        extractor: The part of `model` before the head, which is compiled already.
        head: The layers of the head.
        val_outputs: The outputs of `model` for the validation split.
    """

    model: keras.Model
    extractor: keras.Model
    head: Head
    val_outputs: dict[str, np.ndarray]

    def compute_outputs(self, images: Images) -> dict[str, np.ndarray]:
        """Return the outputs of `model` for `images`, without compiling it."""
        return self.head.compute_outputs(*run_model(self.extractor, images))


def fit_verdict(
    model: keras.Model,
    train: Any,
    val: Any,
    class_weights: Any = None,
    *,
    from_logits: bool | None = None,
) -> keras.Model:
    """Add the uncertainty head to a trained classifier.

    The head reads the channel means of the feature maps that enter the FANL layers. In a model
    without FANL, it reads those of the last feature map at each resolution.

    Args:
        model: A model with one channels-last input and one output of logits or probabilities. It
            is not modified, and the result shares its weights.
        train: The training data as the model takes it: an `(images, labels)` pair of arrays, a
            batched `tf.data.Dataset`, a `keras.utils.PyDataset` or a torch `DataLoader`.
        val: Data that the model was not trained on, in the same form. Keep further data aside
            for thresholds and for reporting.
        class_weights: The weight that each class had in training, (classes,), if they differed.
            The head uses it to correct the probabilities to the true prevalence.
        from_logits: Whether `model` returns logits. By default, this follows from its last layer
            or its compiled loss.

    Returns:
        A Functional model with the same input. Its outputs are `logits` and those of
        `layers.GaussianVerdict` or, for multi-label data, of `layers.FindingVerdict`.

    Raises:
        InputError: If the model has another signature or too few outputs for the labels, or if
            `from_logits` is `None` and cannot be inferred.

    Example:
        ```python
        classifier = keras_fanl.fit_verdict(model, (x_train, y_train), (x_val, y_val))
        uncertainty = classifier.predict(x_test)["uncertainty"]
        ```
    """
    dataset = from_iterables([train, val])
    input_shape = resolve_input_shape(model, dataset.input_shape)
    graph = trace_classifier(model, input_shape)
    examples = np.reshape(dataset.split("val").images[:32], (-1, *input_shape))
    from_logits = resolve_from_logits(model, graph, examples, from_logits)
    logits = convert_to_logits(graph.outputs[0], from_logits, dataset.task.is_multi_label)
    extractor = build_extractor(keras.Model(graph.input, logits), dataset.pixel_range)
    train, val = (_reshape_split(dataset.split(name), input_shape) for name in ("train", "val"))
    return attach_head(extractor, train, val, class_weights).model


def resolve_input_shape(model: keras.Model, data_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which `model` takes a sample of `data_shape`, (*spatial, channels)."""
    model_shape = getattr(model, "input_shape", None)
    if isinstance(model_shape, list | dict):
        raise InputError(f"`model` must have one input. Received: input shapes {model_shape}")
    has_no_channel_axis = model_shape and len(model_shape) == len(data_shape)
    return data_shape[:-1] if has_no_channel_axis and data_shape[-1] == 1 else data_shape


def attach_head(
    extractor: keras.Model, train: Split | Features, val: Split, class_weights: Any = None
) -> Classifier:
    """Fit the uncertainty head for the result of `build_extractor`. See `fit_verdict`."""
    output_count = extractor.outputs[0].shape[1]
    if val.labels.ndim == 2 and val.labels.shape[1] != output_count:
        raise InputError(
            f"`model` must have one output for each of the {val.labels.shape[1]} findings. "
            f"Received: {output_count} outputs"
        )
    if (
        val.labels.ndim == 1
        and (label := max(train.labels.max(), val.labels.max())) >= output_count
    ):
        raise InputError(
            f"Labels must be below the model's {output_count} classes. Received: label {label}"
        )
    if isinstance(train, Split):
        train = extract_features(extractor, sample_fitting_split(train))
    val_features = extract_features(extractor, val)
    make_name = partial(make_unique_name, extractor)
    head = fit_head(train, val_features, get_stage_widths(extractor), class_weights, make_name)
    model = keras.Model(extractor.input, head(*extractor.outputs), name="classifier")
    return Classifier(model, extractor, head, head.compute_outputs(*val_features[:3]))


def _reshape_split(split: Split, input_shape: tuple[int, ...]) -> Split:
    if split.images.shape[1:] == input_shape:
        return split
    return Split(np.reshape(split.images, (-1, *input_shape)), split.labels)


def sample_fitting_split(train: Split) -> Split:
    """Return at most `MAX_FITTING_IMAGES` samples, with an equal limit for each class."""
    labels = train.labels if train.labels.ndim == 1 else np.zeros(len(train.labels))
    classes, rng = np.unique(labels), np.random.default_rng(0)
    limit = MAX_FITTING_IMAGES // len(classes)
    indices = [rng.permutation(np.flatnonzero(labels == label))[:limit] for label in classes]
    selected = np.sort(np.hstack(indices))
    return Split(LazyRows(train.images, selected), train.labels[selected])
