"""Estimate the weights of the uncertainty head from NumPy arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import linalg

from keras_fanl.backend import jit_if_jax
from keras_fanl.layers import FindingVerdict, GaussianVerdict, Hesitation
from keras_fanl.uncertainty.gaussians import Gaussians
from keras_fanl.uncertainty.probing import Features
from keras_fanl_runtime.hesitation import REACH, TYPICAL_QUANTILE
from keras_fanl_runtime.scaling import fit_temperature

MAX_DIMENSIONS = 128
MAX_WHITENING_VALUES = 2**22  # Limits the dimensions for many classes
DEVIATION_FLOOR = 0.05  # Relative to the mean, so that an almost constant channel is not amplified
STATISTIC_NOISE = 0.02  # A smaller change of an image statistic is not evidence.
FOLD_COUNT = 4
CHUNK_SIZE = 4096


class Head(NamedTuple):
    """The fitted layers of an uncertainty head."""

    hesitation: Hesitation
    verdict: GaussianVerdict | FindingVerdict

    def __call__(self, logits: Any, descriptors: Any, statistics: Any) -> dict[str, Any]:
        """Return a classifier's outputs for the symbolic or concrete outputs of its extractor."""
        hesitation = self.hesitation(ops.concatenate([statistics, descriptors], axis=1))
        if isinstance(self.verdict, FindingVerdict):
            return {"logits": logits, **self.verdict(logits, hesitation)}
        return {"logits": logits, **self.verdict(logits, descriptors, hesitation)}

    def compute_outputs(self, *arrays: np.ndarray) -> dict[str, np.ndarray]:
        """Call the head on NumPy arrays."""
        return _map_chunks(self.__call__, *arrays)


def fit_head(
    train: Features,
    val: Features,
    stage_widths: Sequence[int],
    class_weights: np.ndarray | None = None,
    make_name: Callable[[str], str] = str,
) -> Head:
    """Return a fitted uncertainty head.

    Args:
        train: Training samples, which determine the Gaussians. Their logits are not used.
        val: Held-out samples, which determine three scales: of π, of the Gaussians' evidence, and
            the temperature. Only the temperature depends on their labels.
        stage_widths: The number of descriptors from each stage of the network.
        class_weights: The weight that each class had in training, (classes,), if they differed.
        make_name: Returns an unused layer name, given a preferred one.
    """
    hesitation = _fit_hesitation(train, val, stage_widths, make_name("hesitation"))
    if train.labels.ndim == 2:
        return Head(hesitation, FindingVerdict(name=make_name("verdict")))
    return Head(hesitation, _fit_verdict(train, val, class_weights, make_name("verdict")))


def _fit_hesitation(
    train: Features, val: Features, stage_widths: Sequence[int], name: str
) -> Hesitation:
    """Model the image statistics and an equal number of channels from each stage.

    Neither a projection nor unit length is applied: other modalities differ most in the norm, and
    in the directions in which the training data varies least.
    """
    labels = train.labels if train.labels.ndim == 1 else np.zeros(len(train.labels), int)
    labels = np.unique(labels, return_inverse=True)[1]
    class_count = int(labels.max()) + 1
    quota = max(_count_dimensions(len(labels), class_count) // len(stage_widths), 1)
    features = np.hstack([train.statistics, train.descriptors], dtype=float)
    statistic_count = train.statistics.shape[1]
    starts = statistic_count + np.cumsum([0, *stage_widths[:-1]])
    columns = list(range(min(statistic_count, MAX_DIMENSIONS // 4)))
    # The channel means follow three statistics without a unit, the first of which is log variance.
    contrast = np.exp(np.median(features[:, 0]) / 2)
    floors = [STATISTIC_NOISE * (1 if column < 3 else contrast) for column in columns]
    for start, width in zip(starts.tolist(), stage_widths, strict=True):
        deviations = features[:, start : start + width].std(axis=0)
        stage_columns = np.argsort(deviations <= 0, stable=True)[:quota]  # Dead channels last
        columns += (start + stage_columns).tolist()
        floors += [DEVIATION_FLOOR * deviations.mean()] * len(stage_columns)

    features = features[:, columns]
    mean, deviation = features.mean(axis=0), features.std(axis=0) + floors + 1e-12
    samples = (features - mean) / deviation
    noise = np.less(columns, statistic_count) * floors / deviation
    fit_gaussians = partial(Gaussians.fit, class_count=class_count, noise=noise)
    gaussians = fit_gaussians(samples, labels)
    val_samples = (np.hstack([val.statistics, val.descriptors])[:, columns] - mean) / deviation
    # A validation split can be tiny or lack classes, so cross-fitted distances are a lower bound.
    distances = [gaussians.compute_nearest_distances(val_samples)]
    if len(labels) >= FOLD_COUNT:
        distances.append(_cross_fit_distances(fit_gaussians, samples, labels))
    typical = max(np.quantile(values, TYPICAL_QUANTILE) for values in distances)

    layer = Hesitation(class_count, columns, name=name)
    layer.build((None, statistic_count + sum(stage_widths)))
    layer.origin.assign(mean)
    layer.whitening.assign(np.hstack(list(gaussians.whitening)) / deviation[:, None])
    layer.centers.assign(gaussians.centers)
    layer.reach.assign(REACH * max(typical, 1e-6))
    return layer


def _cross_fit_distances(
    fit_gaussians: Callable[..., Gaussians], samples: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    folds = np.argsort(np.argsort(labels, stable=True)) % FOLD_COUNT
    distances = []
    for fold in range(FOLD_COUNT):
        gaussians = fit_gaussians(samples[folds != fold], labels[folds != fold])
        distances.append(gaussians.compute_nearest_distances(samples[folds == fold]))
    return np.concatenate(distances)


def _fit_verdict(
    train: Features, val: Features, class_weights: np.ndarray | None, name: str
) -> GaussianVerdict:
    class_count, descriptors = val.logits.shape[1], train.descriptors.astype(float)
    mean, deviation = descriptors.mean(axis=0), descriptors.std(axis=0)
    deviation += DEVIATION_FLOOR * deviation.mean() + 1e-12
    unit = (descriptors - mean) / deviation
    unit /= np.linalg.norm(unit, axis=1, keepdims=True) + 1e-12
    size = min(_count_dimensions(len(unit), class_count), len(mean))
    # The scatter matrix of a wide network is larger than the samples.
    if len(unit) < len(mean):
        projection = linalg.svd(unit, full_matrices=False)[2][:size].T
    else:
        projection = linalg.eigh(unit.T @ unit)[1][:, -size:]
    gaussians = Gaussians.fit(unit @ projection, train.labels, class_count)

    layer = GaussianVerdict(size, name=name)
    layer.build(val.logits.shape, val.descriptors.shape)
    layer.origin.assign(mean)
    layer.scale.assign(1 / deviation)
    layer.projection.assign(projection)
    layer.whitening.assign(np.hstack(list(gaussians.whitening)))
    layer.centers.assign(gaussians.centers)
    layer.log_determinants.assign(gaussians.log_determinants)
    log_weights = np.log(np.ones(class_count) if class_weights is None else class_weights)
    layer.log_class_weights.assign(log_weights)
    layer.temperature.assign(fit_temperature(val.logits, val.labels, -log_weights))
    evidence = _map_chunks(layer.compute_gaussian_evidence, val.descriptors)
    predicted = val.logits.argmax(axis=1)
    logit_scale, scale = (_measure_margins(x, predicted) for x in (val.logits, evidence))
    layer.gaussian_scale.assign(logit_scale / max(scale, 1e-6))
    return layer


def _count_dimensions(sample_count: int, class_count: int) -> int:
    limit = int((MAX_WHITENING_VALUES / class_count) ** 0.5)
    return min(MAX_DIMENSIONS, max(sample_count // 2, 1), limit)


def _measure_margins(scores: np.ndarray, predicted: np.ndarray) -> float:
    """Return the root mean square of the predicted class's lead, which exists for one sample."""
    is_predicted = predicted[:, None] == np.arange(scores.shape[1])
    margins = scores[is_predicted] - np.where(is_predicted, -np.inf, scores).max(axis=1)
    return float(np.sqrt(np.mean(np.square(margins, dtype=float))))


def _map_chunks(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Apply a function of tensors to `CHUNK_SIZE` rows at a time, and return NumPy arrays."""
    function = jit_if_jax(function)
    results = [
        function(*(ops.convert_to_tensor(array[start : start + CHUNK_SIZE]) for array in arrays))
        for start in range(0, len(arrays[0]), CHUNK_SIZE)
    ]
    return keras.tree.map_structure(
        lambda *parts: np.concatenate([ops.convert_to_numpy(part) for part in parts]), *results
    )
