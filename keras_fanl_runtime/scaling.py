"""Transform class probabilities. Functions with an `xp` take `numpy` or `keras.ops`."""

import math
from types import ModuleType
from typing import Any

import numpy as np

MIN_PROBABILITY = 1e-30


def compute_softmax(logits: Any, xp: ModuleType = np) -> Any:
    """Return the softmax of `logits`, of shape (N, classes)."""
    weights = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    return weights / xp.sum(weights, axis=1, keepdims=True)


def compute_log(probabilities: Any, xp: ModuleType = np) -> Any:
    """Return the logarithm of `probabilities`, which is finite for 0."""
    return xp.log(xp.maximum(probabilities, MIN_PROBABILITY))


def apply_temperature(probabilities: Any, temperature: float, xp: ModuleType = np) -> Any:
    """Apply temperature scaling: softmax(log(probabilities) / temperature).

    Args:
        probabilities: An array or tensor of shape (N, classes).
        temperature: A positive number. Values above 1 reduce the confidence.
        xp: The array namespace of `probabilities`.

    Returns:
        The scaled probabilities, with the type and shape of `probabilities`.
    """
    if temperature == 1:
        return probabilities
    return compute_softmax(compute_log(probabilities, xp) / temperature, xp)


def limit_confidence(probabilities: Any, limits: Any, xp: ModuleType = np) -> Any:
    """Mix `probabilities` with the uniform distribution, up to a limit on the largest one.

    Args:
        probabilities: An array or tensor of shape (N, classes).
        limits: Of shape (N, 1), and at least 1 / classes.
        xp: The array namespace of both.

    Returns:
        Probabilities with the same order of classes. Applying the limit again changes nothing.
    """
    uniform = 1 / probabilities.shape[1]
    excess = xp.max(probabilities, axis=1, keepdims=True) - uniform
    scale = xp.minimum((limits - uniform) / xp.maximum(excess, 1e-6), 1.0)
    return scale * probabilities + (1 - scale) * uniform


def fit_temperature(logits: np.ndarray, labels: np.ndarray, offsets: Any = 0) -> float:
    """Return the T that makes softmax(logits / T + offsets) most likely for `labels`.

    Args:
        logits: Of shape (N, classes). Rows with a non-finite value are ignored.
        labels: Class indices of shape (N,).
        offsets: A constant for each class, of shape (classes,).
    """
    is_finite = np.isfinite(logits).all(axis=1)
    if not is_finite.any():
        return 1.0
    from scipy import optimize

    logits, labels = logits[is_finite].astype(float), labels[is_finite]

    def compute_loss(log_temperature: float) -> float:
        scaled = compute_softmax(logits / math.exp(log_temperature) + offsets)
        likelihoods = np.maximum(scaled[np.arange(len(labels)), labels], 1e-12)
        # The Gaussian prior keeps the temperature above 0 for a sample without errors.
        return float(-np.log(likelihoods).sum() + 5 * log_temperature**2)

    return math.exp(optimize.minimize_scalar(compute_loss, bounds=(-3, 3), method="bounded").x)
