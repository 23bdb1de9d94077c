"""Probabilities, decisions and uncertainty for the findings of a multi-label task."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from keras_fanl_runtime.tasks import MISSING_LABEL

# The precisions of Gaussian priors on the logarithm of a slope, and on an intercept
PRIOR_PRECISIONS = np.array([10, 0.25])


@dataclass(frozen=True)
class Findings:
    """Platt scaling and a decision threshold for each finding.

    Attributes:
        slopes: A finding's probability is sigmoid(slope · logit + intercept).
        intercepts: See `slopes`.
        thresholds: A finding with a higher probability is reported.
    """

    slopes: list[float]
    intercepts: list[float]
    thresholds: list[float]

    @classmethod
    def make_identity(cls, finding_count: int) -> Findings:
        """Return the parameters that report each finding whose logit is positive."""
        return cls([1.0] * finding_count, [0.0] * finding_count, [0.5] * finding_count)

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray) -> Findings:
        """Fit the scaling, and the thresholds that maximise each finding's expected F1 score.

        Args:
            logits: The model's outputs for held-out images, of shape (N, findings).
            labels: Indicators of the same shape. `MISSING_LABEL` entries are ignored.
        """
        is_known = (labels != MISSING_LABEL) & np.isfinite(logits)
        columns = zip(logits.T.astype(float), labels.T, is_known.T, strict=True)
        parameters = [_fit_finding(z[rows], y[rows]) for z, y, rows in columns]
        return cls(*map(list, zip(*parameters, strict=True)))

    def compute_outputs(
        self, logits: Any, hesitation: Any, ood_weights: Any, xp: ModuleType = np
    ) -> dict[str, Any]:
        """Decide each finding, and compute the probability that any decision is wrong.

        Args:
            logits: An array or tensor of shape (N, findings).
            hesitation: π, of shape (N,).
            ood_weights: How far each image's probabilities move to the thresholds, (N, 1).
            xp: The array namespace of the arguments: `numpy` or `keras.ops`.

        Returns:
            `probabilities` and the boolean `findings`, of shape (N, findings), and `membership`,
            `non_membership` and `uncertainty`, of shape (N,). Findings count as independent.
        """
        slopes, intercepts, thresholds = (
            xp.array(values, "float32")
            for values in (self.slopes, self.intercepts, self.thresholds)
        )
        scaled = xp.clip(logits * slopes + intercepts, -80.0, 80.0)
        probabilities = 1 / (1 + xp.exp(-scaled))
        findings = probabilities > thresholds
        odds_of_error = xp.exp(xp.where(findings, -scaled, scaled))
        all_correct = xp.exp(-xp.sum(xp.log(1 + odds_of_error), axis=1))
        non_membership = (1 - hesitation) * (1 - all_correct)
        return {
            "probabilities": probabilities + ood_weights * (thresholds - probabilities),
            "findings": findings,
            "membership": (1 - hesitation) * all_correct,
            "non_membership": non_membership,
            "uncertainty": xp.minimum(non_membership + hesitation, 1.0),
        }


def _fit_finding(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    from scipy import optimize, special

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(parameters[0]) * logits
        residuals = special.expit(scaled + parameters[1]) - labels
        loss = -special.log_expit((scaled + parameters[1]) * (2.0 * labels - 1)).sum()
        gradient = np.array([residuals @ scaled, residuals.sum()]) + PRIOR_PRECISIONS * parameters
        return loss + PRIOR_PRECISIONS @ parameters**2 / 2, gradient

    bounds = (-4, 4), (None, None)
    log_slope, intercept = optimize.minimize(compute_loss, np.zeros(2), jac=True, bounds=bounds).x
    threshold = 0.5
    if labels.any():
        # For calibrated probabilities, the best threshold is half of the best F1 score. Expected
        # counts vary less than observed ones.
        ranked = -np.sort(-special.expit(np.exp(log_slope) * logits + intercept))
        threshold = np.max(np.cumsum(ranked) / (np.arange(1, len(ranked) + 1) + ranked.sum()))
    return float(np.exp(log_slope)), float(intercept), float(threshold)
