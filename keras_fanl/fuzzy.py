"""The equations of FANL's fuzzy step as pure functions, with the paper's equation numbers.

B is the batch size, C the channel count and K the cluster count. K is the *first* axis, which
keeps the long axes contiguous. Lines marked "checkpoint" follow the authors' released weights
where the paper is silent or differs. The functions need float32 or float64: 1e-8 is zero in
float16.
"""

from typing import NamedTuple

from keras import ops

from keras_fanl.types import Tensor


class Triple(NamedTuple):
    """An intuitionistic fuzzy set: μ, ν and π, which sum to 1."""

    membership: Tensor
    non_membership: Tensor
    hesitation: Tensor


def compute_sigma(logit: Tensor) -> Tensor:
    """Compute Eq. 6 elementwise: σ = 0.1 + 0.4·sigmoid(`logit`)."""
    return 0.1 + 0.4 * ops.sigmoid(logit)


def compute_membership(z: Tensor, centers: Tensor, sigma: Tensor) -> Tensor:
    """Compute Eq. 5, 7 and 8: μ = g / Σ_k g, with g = exp(−(z − c_k)² / 2σ²).

    Args:
        z: Descriptors of shape (..., C).
        centers: Cluster centres of shape (K,).
        sigma: Cluster widths of shape (..., 1).

    Returns:
        μ, of shape (K, ..., C).
    """
    centers = ops.reshape(centers, (-1,) + (1,) * len(z.shape))
    exponent = ops.square(z - centers) * (-0.5 / ops.square(sigma))
    gaussian = ops.exp(ops.maximum(exponent, -10.0))  # checkpoint: the exponent is clipped
    return gaussian * ops.reciprocal(ops.sum(gaussian, axis=0) + 1e-8)


def compute_triple(mu: Tensor) -> Triple:
    """Compute Eq. 9 and 10 elementwise: ν = (1 − μ)^1.6 and π = 1 − μ − ν."""
    # Rounding can make 1 − μ zero or negative. exp and log are vectorised; pow is not.
    complement = ops.maximum(1.0 - mu, 1e-12)
    nu = ops.exp(1.6 * ops.log(complement))
    # checkpoint: π is clipped to [0.01, 0.98]. Its maximum is 0.172, so only 0.01 applies.
    pi = ops.maximum(complement - nu, 0.01)
    scale = ops.reciprocal(mu + nu + pi)  # checkpoint: the triple sums to 1
    return Triple(mu * scale, nu * scale, pi * scale)


def compute_channel_statistics(z: Tensor) -> Tensor:
    """Compute the statistics across channels that generate α, β and γ (checkpoint).

    Args:
        z: Descriptors of shape (B, C).

    Returns:
        The mean, unbiased standard deviation, maximum, minimum and skewness, of shape (B, 5).
    """
    if z.shape[0] == 0:  # `ops.max` rejects an empty batch on TensorFlow and torch.
        return ops.zeros((0, 5), ops.dtype(z))
    mean = ops.mean(z, axis=-1, keepdims=True)
    centered = z - mean
    squared = ops.square(centered)
    variance = ops.sum(squared, axis=-1, keepdims=True) / max(z.shape[-1] - 1, 1)
    std = ops.sqrt(variance + 1e-20)  # The gradient of sqrt is infinite at zero.
    skewness = ops.mean(squared * centered, axis=-1, keepdims=True) / (variance * std + 1e-8)
    extremes = [ops.max(z, axis=-1, keepdims=True), ops.min(z, axis=-1, keepdims=True)]
    return ops.concatenate([mean, std, *extremes, skewness], axis=-1)


def compute_fusion_weights(logits: Tensor, temperature: Tensor) -> Tensor:
    """Compute (α, β, γ) = softmax(`logits` / clip(T, 0.1, 5)), of shape (B, 3) (checkpoint)."""
    return ops.softmax(logits / ops.clip(temperature, 0.1, 5.0))


def fuse_triple(mu: Tensor, pi: Tensor, weights: Tensor) -> Tensor:
    """Compute Eq. 11–14: W = α·μ + β·(1 − ν) + γ·π, in which 1 − ν equals μ + π.

    Args:
        mu: The mean of μ over the clusters, of shape (B, C).
        pi: The mean of π over the clusters, of shape (B, C).
        weights: (α, β, γ), of shape (B, 3).

    Returns:
        W, of shape (B, C).
    """
    alpha, beta, gamma = ops.split(weights, 3, axis=-1)
    return (alpha + beta) * mu + (beta + gamma) * pi


def scale_descriptors(standardized: Tensor) -> Tensor:
    """Map ±2 standard deviations to [0, 1], the initial range of the centres (not in the paper)."""
    return 0.5 + 0.25 * standardized


def compute_cluster_mean(values: Tensor, logits: Tensor) -> Tensor:
    """Compute Σ_k softmax(`logits`)_k·`values`_k, from (K, B, C) to (B, C) (not in the paper).

    μ sums to 1 over the clusters, so the paper's unweighted mean is 1/K for every input.
    """
    return ops.sum(values * ops.reshape(ops.softmax(logits), (-1, 1, 1)), axis=0)
