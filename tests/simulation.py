"""Simulated patients and model outputs, for checking bounds against known population values."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

MIN_COVERAGE = 0.93  # For a nominal 95%, allowing for simulation error


class Sample(NamedTuple):
    outputs: dict[str, np.ndarray]
    labels: np.ndarray
    groups: np.ndarray
    is_error: np.ndarray


@dataclass(frozen=True)
class Site:
    """A patient population, and a classifier's behavior on it.

    Attributes:
        prevalences: The probability of each class.
        mean_size: The mean of the geometrically distributed number of images of a patient.
        correlation: The fraction of the logits' variance that a patient's images have in common.
        margin: The mean advantage of the true class's logit.
        failure_rate: The fraction of patients whose images are all confidently misclassified.
        ood_rate: The fraction of patients whose hesitation exceeds 0.5.
        has_mixed_labels: Whether each image of a patient has an independent label.
        size_effect: The decrease of `margin` per e-fold increase in a patient's image count.
        logit_scale: Multiplies the logits. Values above `margin` are overconfident.
    """

    prevalences: tuple[float, ...] = (0.5, 0.5)
    mean_size: float = 6
    correlation: float = 0.7
    margin: float = 2
    failure_rate: float = 0
    ood_rate: float = 0
    has_mixed_labels: bool = False
    size_effect: float = 0
    logit_scale: float = 2

    @property
    def class_names(self):
        return list("abcdefghij"[: len(self.prevalences)])

    def draw_sample(self, patient_count, seed):
        rng, class_count = np.random.default_rng([seed, patient_count]), len(self.prevalences)
        sizes = rng.geometric(1 / self.mean_size, patient_count)
        groups = np.repeat(np.arange(patient_count), sizes)
        labels = rng.choice(class_count, len(groups), p=self.prevalences)
        if not self.has_mixed_labels:
            labels = labels[groups]
        margins = self.margin - self.size_effect * np.log(sizes / self.mean_size)
        margins[rng.random(patient_count) < self.failure_rate] = -5
        logits = self.logit_scale * (
            margins[groups, None] * np.eye(class_count)[labels]
            + rng.normal(0, self.correlation**0.5, (patient_count, class_count))[groups]
            + rng.normal(0, (1 - self.correlation) ** 0.5, (len(groups), class_count))
        )
        is_ood = rng.random(patient_count) < self.ood_rate
        hesitation = (0.6 * is_ood + 1e-3 * rng.random(patient_count))[groups]
        hesitation += 1e-4 * rng.random(len(groups))
        return Sample(
            make_outputs(logits, hesitation), labels, groups, logits.argmax(axis=1) != labels
        )

    @cache  # noqa: B019 (the sites are module constants)
    def get_population(self):
        return self.draw_sample(20_000, seed=10**6)


def make_outputs(logits, hesitation):
    """Return the outputs of `Verdict` for the given logits and hesitation."""
    probabilities = special.softmax(logits, axis=1)
    non_membership = (1 - hesitation) * (1 - probabilities.max(axis=1))
    return {
        "logits": logits,
        "probabilities": probabilities,
        "support": probabilities,
        "hesitation": hesitation,
        "non_membership": non_membership,
        "uncertainty": non_membership + hesitation,
    }


SITES = {
    "independent": Site(mean_size=1),
    "clustered": Site(correlation=0.95, size_effect=0.3),
    "rare_class": Site(prevalences=(0.6, 0.35, 0.05), margin=2.5),
    # Image-level noise suggests independence, and a small sample often lacks the failures.
    "shifted": Site(
        correlation=0.1, failure_rate=0.05, ood_rate=0.2, has_mixed_labels=True, logit_scale=4
    ),
}
