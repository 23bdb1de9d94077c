"""Compute the entries of `evaluation.json` from a run's outputs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fanl.corruptions import SEVERITIES, apply_corruption, get_corruptions
from keras_fanl.metrics.classification import compute_metrics, compute_probability_metrics
from keras_fanl.metrics.intervals import compute_metric_intervals, compute_selective_intervals
from keras_fanl.metrics.selective import (
    compute_error_auroc,
    compute_referral_metrics,
    compute_selective_metrics,
)
from keras_fanl.runs.holdout import HeldOutSet
from keras_fanl.runs.run import Run
from keras_fanl.uncertainty.baselines import UncertaintyScore
from keras_fanl_runtime.calibration import Outputs
from keras_fanl_runtime.groups import aggregate_groups
from keras_fanl_runtime.tasks import MISSING_LABEL, find_errors

type Results = dict[str, Any]
type Scores = dict[str, UncertaintyScore]
# The limits on each set of corrupted or out-of-distribution images
MIN_SUBSET_SIZE, MAX_SUBSET_SIZE, MAX_SUBSET_ELEMENTS = 32, 1000, 2**22


def get_subset_size(run: Run) -> int:
    """Return the largest number of images in a corrupted or out-of-distribution set."""
    size = MAX_SUBSET_ELEMENTS // math.prod(run.input_shape)
    return min(max(size, MIN_SUBSET_SIZE), MAX_SUBSET_SIZE)


def score_predictions(
    run: Run, outputs: Outputs, labels: np.ndarray, groups: np.ndarray | None
) -> Results:
    """Return the `metrics`, their `intervals` and, if the run refers images, the `referral`."""
    arrays = labels, outputs["probabilities"], run.class_names
    logits, findings = outputs["logits"], outputs.get("findings")
    results = {
        "metrics": compute_metrics(*arrays, run.task, logits, findings),
        "intervals": compute_metric_intervals(*arrays, logits, groups, findings),
    }
    if "refer" in outputs:
        per_class, is_member = {}, run.task.to_indicators(labels, len(run.class_names))
        for index, name in enumerate(run.class_names):
            class_labels = labels
            if run.task.is_multi_label:  # Errors in the other findings do not count.
                class_labels = np.where(np.arange(labels.shape[1]) == index, labels, MISSING_LABEL)
            per_class[name] = compute_referral_metrics(outputs, class_labels, is_member[:, index])
        results["referral"] = {**compute_referral_metrics(outputs, labels), "per_class": per_class}
    return results


def score_patients(run: Run, outputs: Outputs, samples: HeldOutSet) -> Results:
    """Return `score_predictions` for one prediction for each patient, if any has a true label.

    A patient has every finding of their images. In other tasks, a patient whose images have
    different labels is counted in `left_out`.
    """
    patients = aggregate_groups(
        outputs, samples.group_ids, run.task, run.class_names, run.calibration
    )
    order = np.argsort(samples.group_ids, kind="stable")
    identifiers, starts = np.unique(samples.group_ids[order], return_index=True)
    rows = np.searchsorted(identifiers, patients["group"].astype(int))
    labels = np.maximum.reduceat(samples.labels[order], starts)[rows]
    has_label = np.ones(len(labels), bool)
    if not run.task.is_multi_label:
        has_label = labels == np.minimum.reduceat(samples.labels[order], starts)[rows]
    results: Results = {"left_out": int(np.sum(~has_label))}
    if has_label.any():
        results |= score_predictions(run, _take_rows(patients, has_label), labels[has_label], None)
    return results


def score_subgroup(run: Run, outputs: Outputs, samples: HeldOutSet, indices: np.ndarray) -> Results:
    """Return the number of `patients` and `score_predictions` for the samples at `indices`."""
    groups = samples.group_ids[indices]
    return {
        "patients": len(np.unique(groups)) if samples.unit == "patient" else None,
        **score_predictions(run, _take_rows(outputs, indices), samples.labels[indices], groups),
    }


class UncertaintyEvaluator:
    """Compares a run's uncertainty with the baseline scores.

    Args:
        run: A run with a calibration.
        ensemble: Other runs, whose average with `run` is a baseline.
        samples: The evaluated samples.
        outputs: The result of `run.predict` for them.
        quick: Whether to omit the baselines that need several passes of the network.
    """

    def __init__(
        self, run: Run, ensemble: Sequence[Run], samples: HeldOutSet, outputs: Outputs, quick: bool
    ) -> None:
        self.run, self.samples, self.outputs, self.quick = run, samples, outputs, quick
        self.scorer = None if run.task.is_multi_label else run.make_scorer(ensemble)
        self.scores = self._compute_scores(samples.images, outputs)
        self.curves = self._mark_errors(self.scores, outputs, samples.labels)

    def evaluate_scores(self) -> Results:
        """Return each score's selective classification metrics, with intervals."""
        return {
            name: {
                "passes": self.scores[name].passes,
                **compute_selective_metrics(*curve),
                "intervals": compute_selective_intervals(*curve, self.samples.group_ids),
            }
            for name, curve in self.curves.items()
        }

    def evaluate_corruptions(self) -> Results:
        """Return the results for a subset of the samples under each corruption and severity."""
        run, order = self.run, np.random.default_rng(0).permutation(len(self.samples.labels))
        indices = np.sort(order[: get_subset_size(run)])
        images, labels = self.samples.images[indices], self.samples.labels[indices]
        # Recomputing the clean scores would give MC dropout a second value for the same images.
        clean_scores = {
            name: score._replace(values=score.values[indices], predicted=score.predicted[indices])
            for name, score in self.scores.items()
        }
        results = {
            "none": self._evaluate_subset(labels, _take_rows(self.outputs, indices), clean_scores)
        }
        for name, severity in itertools.product(get_corruptions(run.input_shape), SEVERITIES):
            corrupted = apply_corruption(images, name, severity, run.pixel_range, seed=1)
            corrupted = run.format.validate_batch(corrupted)
            outputs = run.predict(corrupted)
            scores = self._compute_scores(corrupted, outputs)
            results[f"{name} {severity}"] = self._evaluate_subset(labels, outputs, scores)
        return results

    def evaluate_ood_detection(self, dataset_name: str, images: np.ndarray) -> Results:
        """Return how well each score separates out-of-distribution `images` from the samples."""
        outputs = self.run.predict(images)
        is_ood = np.arange(len(images) + len(self.samples.labels)) < len(images)

        def compute_auroc(ood_values: np.ndarray, values: np.ndarray) -> float:
            return compute_error_auroc(np.concatenate([ood_values, values]), is_ood)

        return {
            "name": dataset_name,
            "images": len(images),
            "referred": int(outputs["refer"].sum()),
            "hesitation_auroc": compute_auroc(outputs["hesitation"], self.outputs["hesitation"]),
            "auroc": {
                name: compute_auroc(score.values, self.scores[name].values)
                for name, score in self._compute_scores(images, outputs).items()
            },
        }

    def _compute_scores(self, images: np.ndarray, outputs: Outputs) -> Scores:
        if self.scorer:
            return self.scorer.compute_scores(images, dict(outputs), self.quick)
        findings, passes = outputs["findings"], float(np.mean(outputs.get("passes", 1)))
        margins = np.abs(outputs["logits"]).min(axis=1)
        return {
            "verdict": UncertaintyScore(outputs["uncertainty"], findings, passes),
            "logit margin": UncertaintyScore(-margins, findings, passes),
            "random": UncertaintyScore(np.random.default_rng(0).random(len(images)), findings, 0),
        }

    def _mark_errors(
        self, scores: Scores, outputs: Outputs, labels: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each score's values, and the error mask of its own predictions."""
        return {
            name: (x.values, x.predicted != labels if self.scorer else find_errors(outputs, labels))
            for name, x in scores.items()
        }

    def _evaluate_subset(self, labels: np.ndarray, outputs: Outputs, scores: Scores) -> Results:
        decisions = outputs["logits"], outputs.get("findings")
        return {
            **compute_probability_metrics(labels, outputs["probabilities"], *decisions),
            **compute_referral_metrics(outputs, labels),
            "scores": {
                name: compute_selective_metrics(*curve)
                for name, curve in self._mark_errors(scores, outputs, labels).items()
            },
        }


def _take_rows(outputs: Outputs, index: np.ndarray) -> dict[str, np.ndarray]:
    return {key: values[index] for key, values in outputs.items()}
