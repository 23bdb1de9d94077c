"""Heatmaps of the evidence for a class."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from scipy import ndimage

from keras_fanl.explainability.gradients import FeatureMap, GradientProbe
from keras_fanl_runtime.errors import InputError


def grad_cam(
    model: keras.Model,
    images: np.ndarray,
    classes: np.ndarray,
    layer: str | None = None,
    *,
    multi_label: bool = False,
) -> np.ndarray:
    """Compute heatmaps of the evidence for a class, from gradients and activations.

    By default, each stage of the network gives the map Σ_c g_c·(a_c − ā_c), from its activations
    a, their means ā over the positions, and the gradients g. That estimates how much the class
    score falls if a position is replaced by the image's average. The positive parts are scaled to
    a maximum of 1 and averaged. With `layer`, the result is instead that layer's Grad-CAM
    (Selvaraju et al., 2017) for the class's logit.

    Args:
        model: A convolutional network or a vision transformer with one input, which returns
            logits. It is not modified.
        images: Model inputs, (N, *spatial, channels).
        classes: The index of the class to explain for each image, (N,).
        layer: The path of a layer that returns a channels-last feature map or patch tokens.
        multi_label: Whether the logits are independent. Otherwise the default heatmap explains
            the difference between the class's logit and the mean of the others.

    Returns:
        Heatmaps of shape (N, *the spatial shape of `layer` or of the finest stage). Each has a
        maximum of 1, or is 0 if no position supports the class.

    Raises:
        InputError: If `classes` or `layer` is invalid, or if `model` has no feature map.

    Example:
        ```python
        classes = run.predict(images)["logits"].argmax(axis=1)
        heatmaps = keras_fanl.grad_cam(run.network, images, classes)
        ```
    """
    images, classes = np.asarray(images), np.asarray(classes)
    probe = GradientProbe(model, images.shape[1:], layer)
    if classes.shape != (len(images),) or not np.isin(classes, range(probe.class_count)).all():
        raise InputError(
            f"`classes` must hold an index below {probe.class_count} for each of {len(images)} "
            f"images. Received: classes={classes}"
        )
    weights = make_logit_weights(classes, probe.class_count, multi_label or layer is not None)
    batches = probe.iter_batches(images, weights)
    if layer is not None:
        return np.concatenate([compute_grad_cam(maps[0]) for maps in batches])
    return np.concatenate([average_maps([*map(compute_evidence, maps)]) for maps in batches])


def make_logit_weights(classes: np.ndarray, class_count: int, are_independent: bool) -> np.ndarray:
    """Return the weights (N, classes) of the logits in the score that a heatmap explains."""
    one_hot = np.eye(class_count)[classes.astype(int)]
    if are_independent or class_count == 1:
        return one_hot
    return one_hot - (1 - one_hot) / (class_count - 1)


def compute_grad_cam(feature_map: FeatureMap) -> np.ndarray:
    """Return the activations weighted by each channel's mean gradient, (N, *spatial)."""
    activations, gradients = feature_map
    return normalize_maps((activations * _average_positions(gradients)).sum(axis=-1))


def compute_evidence(feature_map: FeatureMap) -> np.ndarray:
    """Return each position's signed support for the class score, (N, *spatial).

    Centering removes the features that all positions share, which are large after layer
    normalization. Unlike Grad-CAM, it does not assume that an activation of 0 means "absent".
    """
    activations, gradients = feature_map
    return np.vecdot(activations - _average_positions(activations), gradients)


def average_maps(stage_maps: Sequence[np.ndarray]) -> np.ndarray:
    """Average the normalized maps (N, *spatial) of several stages on the finest of their grids."""
    shape = max((maps.shape[1:] for maps in stage_maps), key=math.prod)
    resized = [normalize_maps(resize_maps(maps.clip(0), shape)) for maps in stage_maps]
    return normalize_maps(np.mean(resized, axis=0))


def resize_maps(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize maps (N, *spatial) to the spatial `shape`, by linear interpolation."""
    factors = np.divide(shape, maps.shape[1:])
    return np.stack(
        [ndimage.zoom(x, factors, order=1, mode="nearest", grid_mode=True) for x in maps]
    )


def normalize_maps(maps: np.ndarray) -> np.ndarray:
    """Clip maps (N, *spatial) at 0, and scale each to a maximum of 1 unless it is 0."""
    maps = np.maximum(maps, 0)
    maxima = maps.max(axis=tuple(range(1, maps.ndim)), keepdims=True)
    return maps / np.where(maxima > 0, maxima, 1)


def _average_positions(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=tuple(range(1, values.ndim - 1)), keepdims=True)
