"""Class-conditional Gaussians that can be estimated from few samples."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.covariance import ledoit_wolf

PRIOR_SAMPLES_PER_DIMENSION = 2  # The weight of the pooled covariance in that of each class


class Gaussians(NamedTuple):
    """One Gaussian for each class, in k dimensions.

    Attributes:
        whitening: Maps a sample to each class's unit variance, (classes, k, k).
        centers: The whitened means, (classes, k).
        log_determinants: Of the covariances, less their mean, (classes,).
    """

    whitening: np.ndarray
    centers: np.ndarray
    log_determinants: np.ndarray

    @classmethod
    def fit(
        cls, samples: np.ndarray, labels: np.ndarray, class_count: int, noise: Any = 0
    ) -> Gaussians:
        """Fit `samples`, (N, k), with each covariance shrunk towards the pooled Ledoit–Wolf one.

        A class without samples gets the overall mean and the pooled covariance. `noise`, of shape
        (k,), is a standard deviation that is added to each dimension of every class.
        """
        size, is_member = samples.shape[1], labels == np.arange(class_count)[:, None]
        means = np.stack([(samples[rows] if rows.any() else samples).mean(0) for rows in is_member])
        residuals = samples - means[labels]
        pooled = (1e-6 * samples.var(axis=0).mean() + 1e-12) * np.eye(size)
        if len(samples) > 1:
            pooled += ledoit_wolf(residuals, assume_centered=True)[0]
        prior_count, factors = PRIOR_SAMPLES_PER_DIMENSION * size, []
        for rows in is_member:
            scatter = residuals[rows].T @ residuals[rows] + prior_count * pooled
            covariance = scatter / (rows.sum() + prior_count) + np.square(noise) * np.eye(size)
            factors.append(linalg.cholesky(covariance))
        whitening = np.linalg.inv(factors)
        log_determinants = 2 * np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
        centers = np.einsum("ci,cij->cj", means, whitening)
        return cls(whitening, centers, log_determinants - log_determinants.mean())

    def compute_nearest_distances(self, samples: np.ndarray) -> np.ndarray:
        """Return each sample's squared Mahalanobis distance to the nearest class, (N,)."""
        pairs = zip(self.whitening, self.centers, strict=True)
        return np.min([np.square(samples @ w - center).sum(axis=1) for w, center in pairs], axis=0)
