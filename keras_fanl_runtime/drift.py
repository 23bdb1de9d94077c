"""Detect that a batch is further from the training data than the calibration set was."""

import math

import numpy as np

from keras_fanl_runtime.bounds import compute_weighted_size

DRIFT_TAIL = 0.05  # The fraction of outliers in the calibration set
DRIFT_SIGNIFICANCE = 1e-3


def detect_drift(
    outlier_count: int | np.ndarray,
    image_count: int | np.ndarray,
    reference_count: int,
    images_per_patient: float,
) -> bool:
    """Test whether a batch has more outliers than the calibration set.

    Drift requires over three times the calibration set's fraction of outliers, and a significant
    one-sided Fisher test in which all images of a patient count as one.

    Args:
        outlier_count: The number of outliers in the batch.
        image_count: The number of images in the batch. If patients are known, both counts are
            arrays of shape (patients,). Otherwise the calibration set's patient size is assumed.
        reference_count: The number of images in the calibration set.
        images_per_patient: The calibration set's patient size.

    Returns:
        Whether the batch has drifted.
    """
    outlier_total, image_total = np.sum(outlier_count), np.sum(image_count)
    if outlier_total <= 3 * DRIFT_TAIL * image_total:
        return False
    size = images_per_patient
    if np.ndim(image_count):
        size = compute_weighted_size(np.asarray(image_count))
    reference_patients = round(reference_count / images_per_patient)
    reference_outliers = math.ceil(DRIFT_TAIL * reference_patients)
    p_value = compute_fisher_tail(
        math.floor(outlier_total / size),
        math.ceil((image_total - outlier_total) / size),
        reference_outliers,
        reference_patients - reference_outliers,
    )
    return p_value < DRIFT_SIGNIFICANCE


def compute_fisher_tail(a: int, b: int, c: int, d: int) -> float:
    """Return the p-value of Fisher's exact test that the odds ratio of [[a, b], [c, d]] exceeds 1.

    Importing `scipy.stats` for this would double the start-up time of a prediction.
    """

    def count_log_subsets(chosen: int, remaining: int) -> float:
        total = math.lgamma(chosen + remaining + 1)
        return total - math.lgamma(chosen + 1) - math.lgamma(remaining + 1)

    log_total = count_log_subsets(a + c, b + d)
    return sum(
        math.exp(count_log_subsets(a + i, b - i) + count_log_subsets(c - i, d + i) - log_total)
        for i in range(min(b, c) + 1)
    )
