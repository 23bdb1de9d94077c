"""Rank the samples of a run's data as likely label errors and as outliers."""

from dataclasses import dataclass

import numpy as np

from keras_fanl.graph.runner import run_model
from keras_fanl.metrics.audit import (
    OUTLIER_DEVIATIONS,
    compute_outlier_scores,
    cross_fit_probabilities,
    flag_label_errors,
    score_labels,
)
from keras_fanl.runs.holdout import HeldOutSet
from keras_fanl.runs.run import Run
from keras_fanl.uncertainty.probing import build_probe


@dataclass(frozen=True)
class SplitAudit:
    """The audit of the N samples of one split. A score is NaN if it cannot be computed.

    Attributes:
        samples: The audited samples.
        label_probabilities: The out-of-sample probability of each given label, (N,).
        suggested_labels: The most probable labels, in the shape of `samples.labels`.
        outlier_scores: Robust z-scores of the distance to other patients' samples, (N,).
    """

    samples: HeldOutSet
    label_probabilities: np.ndarray
    suggested_labels: np.ndarray
    outlier_scores: np.ndarray

    @property
    def is_label_error(self) -> np.ndarray:
        """Whether each label is likely to be wrong."""
        labels = self.samples.labels
        return flag_label_errors(labels, self.label_probabilities, self.suggested_labels)

    @property
    def is_outlier(self) -> np.ndarray:
        """Whether each sample is an outlier."""
        return self.outlier_scores > OUTLIER_DEVIATIONS

    def count_flags(self) -> dict[str, int]:
        """Return the numbers of `images`, likely `label_errors` and `outliers`."""
        return {
            "images": len(self.outlier_scores),
            "label_errors": int(self.is_label_error.sum()),
            "outliers": int(self.is_outlier.sum()),
        }


def audit_samples(
    run: Run, held_out: HeldOutSet, probabilities: np.ndarray, max_training_count: int | None
) -> list[SplitAudit]:
    """Audit the training split, if `held_out` is of the run's own dataset, and then `held_out`.

    The network has partly memorised its training labels, so those are scored by a classifier that
    is cross-fitted on the descriptors. Held-out labels are scored by the run itself.

    Args:
        run: The run.
        held_out: The evaluated samples.
        probabilities: The run's probabilities for them, (N, classes).
        max_training_count: The size of a random subset of a larger training split, or `None`.
    """
    probe = build_probe(run.network)
    splits = [(held_out, run_model(probe, held_out.images)[1], probabilities)]
    groups = held_out.group_ids
    if training := held_out.training:
        indices = np.random.default_rng(0).permutation(len(training.labels))[:max_training_count]
        if len(indices) < len(training.labels):
            training = training.take(np.sort(indices))
        descriptors = run_model(probe, training.images)[1]
        cross_fitted = cross_fit_probabilities(
            descriptors, training.labels, training.group_ids, len(run.class_names)
        )
        splits.insert(0, (training, descriptors, cross_fitted))
        groups = np.concatenate([training.group_ids, training.group_ids.max() + 1 + groups])
    outlier_scores = compute_outlier_scores(np.concatenate([x for _, x, _ in splits]), groups)
    parts = np.split(outlier_scores, [len(samples.labels) for samples, _, _ in splits[:-1]])
    return [
        SplitAudit(samples, *score_labels(samples.labels, split_probabilities), scores)
        for (samples, _, split_probabilities), scores in zip(splits, parts, strict=True)
    ]
