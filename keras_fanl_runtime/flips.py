"""Test-time augmentation for the uncertain images only."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from keras_fanl_runtime.hesitation import MAX_HESITATION
from keras_fanl_runtime.scaling import compute_log, compute_softmax

type ModelFunction = Callable[[Any], Mapping[str, Any]]
# The views after the original, by the number that a modality allows. Bit 0 of a view flips the last
# spatial axis, and bit 1 the preceding one. Bit 2 flips a third axis, or else transposes the two.
VIEWS = {2: (1,), 4: (1, 2, 3), 8: (3, 5, 6)}
EXTRA_PASSES = 0.6  # For each image of the validation split, on average
MAX_CHUNK_VALUES = 2**24


@dataclass(frozen=True)
class Flips:
    """Which images are averaged over which label-preserving flips.

    Attributes:
        view_count: The number of orientations that the modality allows: a key of `VIEWS`.
        threshold: An image is flipped if its first pass gives a higher uncertainty, unless its
            hesitation exceeds `MAX_HESITATION`.
    """

    view_count: int
    threshold: float

    @classmethod
    def fit(cls, uncertainty: np.ndarray, view_count: int) -> Flips:
        """Spend `EXTRA_PASSES` on the highest of the held-out `uncertainty` values, (N,)."""
        fraction = EXTRA_PASSES / len(VIEWS[view_count])
        return cls(view_count, float(np.quantile(np.nan_to_num(uncertainty, nan=1), 1 - fraction)))

    def select_images(self, outputs: Mapping[str, Any]) -> Any:
        """Return the mask of the images to flip, (N,), given the `outputs` of the first pass."""
        return (outputs["uncertainty"] > self.threshold) & (outputs["hesitation"] <= MAX_HESITATION)

    def average_views(
        self, run_model: ModelFunction, images: Any, outputs: Mapping[str, Any], xp: ModuleType = np
    ) -> dict[str, Any]:
        """Return the outputs for all `images`, averaged over their views.

        The logits are averaged, and so are the logarithms of the probabilities and of the support.
        The hesitation is that of the first pass.

        Args:
            run_model: Maps a batch to the outputs of a model with an uncertainty head.
            images: A batch of shape (N, *spatial, channels).
            outputs: The result of `run_model(images)`.
            xp: The array namespace of the arguments: `numpy` or `keras.ops`.
        """
        views = VIEWS[self.view_count]
        flipped = run_model(xp.concatenate([make_view(images, view, xp) for view in views]))

        def compute_mean(name: str, transform: Callable[..., Any] = lambda x, xp: x) -> Any:
            values = transform(xp.concatenate([outputs[name], flipped[name]]), xp)
            return xp.mean(xp.reshape(values, (len(views) + 1, -1, values.shape[1])), axis=0)

        logits, hesitation = compute_mean("logits"), outputs["hesitation"]
        support = compute_softmax(compute_mean("support", compute_log), xp)
        return {
            "logits": logits,
            "probabilities": compute_softmax(compute_mean("probabilities", compute_log), xp),
            **divide_support(logits, support, hesitation, xp),
        }


def divide_support(
    logits: Any, class_support: Any, hesitation: Any, xp: ModuleType = np
) -> dict[str, Any]:
    """Divide 1 − π between the predicted class (μ) and the other classes (ν).

    Args:
        logits: Of shape (N, classes). The largest is the predicted class.
        class_support: A distribution over the classes, of shape (N, classes).
        hesitation: π, of shape (N,).
        xp: The array namespace of the arguments: `numpy` or `keras.ops`.

    Returns:
        `support`, of shape (N, classes), and `membership`, `non_membership`, `hesitation` and
        `uncertainty`, of shape (N,).
    """
    support = (1 - hesitation[:, None]) * class_support
    # Tied classes share the prediction. `argmax` cannot be exported to ONNX.
    is_maximum = xp.sign(logits - xp.max(logits, axis=1, keepdims=True)) + 1
    predicted = is_maximum / xp.sum(is_maximum, axis=1, keepdims=True)
    non_membership = xp.sum(support * (1 - predicted), axis=1)  # 1 − μ − π would lose small values.
    return {
        "support": support,
        "membership": xp.sum(support * predicted, axis=1),
        "non_membership": non_membership,
        "hesitation": hesitation,
        "uncertainty": xp.minimum(non_membership + hesitation, 1.0),
    }


def run_with_flips(
    run_model: ModelFunction,
    images: Any,
    flips: Flips | None,
    first_pass: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Run a model, and average the uncertain images over their flips.

    Args:
        run_model: Maps a batch of any positive size to the model's outputs, as NumPy arrays.
        images: An array of shape (N, *spatial, channels), or `LazyRows`.
        flips: The rule, or `None` for one pass.
        first_pass: The result of `run_model(images)`, if the caller has it.

    Returns:
        The model's outputs. With `flips`, also each image's number of `passes`, of shape (N,).
    """
    outputs = dict(first_pass or run_model(images))
    if flips is None:
        return outputs
    outputs = {name: values.copy() for name, values in outputs.items()}
    is_selected = flips.select_images(outputs)
    indices = np.flatnonzero(is_selected)
    chunk_size = max(MAX_CHUNK_VALUES // math.prod(images.shape[1:]), 1)
    for start in range(0, len(indices), chunk_size):
        rows = indices[start : start + chunk_size]
        selected = {name: values[rows] for name, values in outputs.items()}
        for name, values in flips.average_views(run_model, images[rows], selected).items():
            outputs[name][rows] = values
    return outputs | {"passes": 1 + len(VIEWS[flips.view_count]) * is_selected}


def trace_flips(
    run_model: ModelFunction, images: Any, flips: Flips | None, xp: ModuleType
) -> dict[str, Any]:
    """Compute the result of `run_with_flips` with tensor operations, for an exported graph.

    The second batch has a size that depends on the data. It always has the first image, because
    TensorFlow's reductions reject an empty batch.
    """
    outputs = dict(run_model(images))
    if flips is None:
        return outputs
    is_selected = flips.select_images(outputs)
    positions = xp.cumsum(xp.ones_like(is_selected, "int32"))
    is_run = is_selected | (positions <= 1)
    run_counts = xp.cast(is_run, "int32")
    # LiteRT cannot convert `nonzero`.
    rows = xp.argsort(xp.where(is_run, positions, 2**30))[: xp.sum(run_counts)]
    selected = {name: xp.take(values, rows, axis=0) for name, values in outputs.items()}
    averaged = flips.average_views(run_model, xp.take(images, rows, axis=0), selected, xp)
    # These index the averaged rows, followed by the rows of the first pass.
    indices = xp.where(is_selected, xp.cumsum(run_counts), xp.sum(run_counts) + positions) - 1
    return {
        name: xp.take(xp.concatenate([averaged[name], values]), indices, axis=0)
        for name, values in outputs.items()
    } | {"passes": 1 + len(VIEWS[flips.view_count]) * xp.cast(is_selected, "int32")}


def make_view(images: Any, view: int, xp: ModuleType = np) -> Any:
    """Return a batch of shape (N, *spatial, channels) in one of the orientations of `VIEWS`."""
    spatial_axes = range(len(images.shape) - 2, 0, -1)
    for bit, axis in enumerate(spatial_axes):
        if view >> bit & 1:
            images = xp.flip(images, axis)
    return xp.swapaxes(images, 1, 2) if view >> len(spatial_axes) else images
