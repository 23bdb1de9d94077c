"""Class weights that counter class imbalance during training."""

import numpy as np

from keras_fanl.datasets import Dataset

BALANCE_METHODS = ("sampling", "loss", "none")
RARE_CLASS_RATIO = 1 / 3  # A class below this fraction of the mean class size is oversampled.


def compute_class_weights(dataset: Dataset, method: str) -> np.ndarray:
    """Return one weight for each class of the training split.

    Args:
        dataset: The data. Multi-label tasks get uniform weights.
        method: `"sampling"` returns the repeat count that brings a rare class to the mean class
            size. `"loss"` weights by the inverse effective number of samples (Cui et al., 2019),
            with β = 1 − 1/N. `"none"` returns ones.
    """
    counts = dataset.count_classes("train")
    if method == "none" or dataset.task.is_multi_label:
        return np.ones(len(counts))
    is_present, sizes = counts > 0, np.maximum(counts, 1)
    if method == "sampling":
        mean_size = counts[is_present].mean()
        is_rare = is_present & (counts < RARE_CLASS_RATIO * mean_size)
        return np.where(is_rare, np.round(mean_size / sizes), 1.0)
    weights = 1 / (1 - (1 - 1 / counts.sum()) ** sizes)
    return np.where(is_present, weights / np.average(weights, weights=counts), 1.0)
