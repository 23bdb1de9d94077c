"""Site-specific parameters that convert a model's outputs to decisions, stored as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np

from keras_fanl_runtime.bounds import compute_weighted_size, index_groups
from keras_fanl_runtime.conformal import compute_conformal_threshold
from keras_fanl_runtime.drift import DRIFT_TAIL, detect_drift
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.findings import Findings
from keras_fanl_runtime.flips import Flips
from keras_fanl_runtime.hesitation import MAX_HESITATION, select_max_hesitation
from keras_fanl_runtime.scaling import (
    apply_temperature,
    compute_log,
    fit_temperature,
    limit_confidence,
)
from keras_fanl_runtime.thresholds import Target, select_threshold, should_refer

type Outputs = Mapping[str, np.ndarray]
OOD_REASON = "unlike the training data"
DEFAULT_TARGET = Target()
DEFAULT_THRESHOLD = 0.5  # Without a target
# No probability exceeds 1 − OOD_PENALTY / 2 at `max_hesitation`, or 1 − OOD_PENALTY far above it.
OOD_PENALTY = 0.3


@dataclass(frozen=True)
class Calibration:
    """Decision parameters, fitted on labelled images that did not train the model.

    Attributes:
        source: The dataset and split of the calibration set.
        images: The number of images in the calibration set.
        temperature: Scales the model's probabilities. It is 1 at the training site.
        target: The requirement that `threshold` meets, or `None` if the set was too small.
        threshold: An image with a higher uncertainty is referred.
        bound: The 95% confidence bound on the quantity that `target` constrains.
        coverage: The nominal fraction of prediction sets that contain the true class.
        set_floor: The conformal threshold: the minimum probability of a class in a prediction set.
        usual_hesitation: The 95th percentile of the calibration set's hesitation.
        fingerprints: The hashes of a new site's calibration images, which `evaluate` excludes.
        referred_fraction: The fraction of the calibration set that is referred. It is `None` in
            format 1, whose `bound` is not reported: it ignores patients and the hesitation.
        patients: The number of patients in the calibration set, or `None` if they are unknown.
        images_per_patient: The mean patient size over images. It is 1 for independent images.
        max_hesitation: An image with a higher hesitation is referred as out of distribution.
        flips: Which images are averaged over flips, or `None` if no image is.
        findings: The scaling and threshold of each finding, or `None` unless the task is
            multi-label. Such a task has no temperature and no prediction sets.
    """

    source: str
    images: int
    temperature: float
    target: Target | None
    threshold: float
    bound: float | None
    coverage: float
    set_floor: float
    usual_hesitation: float
    fingerprints: list[str] = field(default_factory=list, repr=False)
    referred_fraction: float | None = None
    patients: int | None = None
    images_per_patient: float = 1.0
    max_hesitation: float = MAX_HESITATION
    flips: Flips | None = None
    findings: Findings | None = None

    @classmethod
    def fit(
        cls,
        outputs: Outputs,
        labels: np.ndarray,
        class_names: Sequence[str],
        target: Target | None = DEFAULT_TARGET,
        coverage: float = 0.95,
        refit_temperature: bool = False,
        source: str = "",
        groups: np.ndarray | None = None,
        max_hesitation: float = MAX_HESITATION,
        flips: Flips | None = None,
    ) -> Calibration:
        """Fit a calibration to a model's outputs for held-out images.

        Args:
            outputs: The model's outputs for N images.
            labels: Class indices of shape (N,), or indicators of shape (N, classes).
            class_names: One name for each class.
            target: Determines the threshold. `None` selects `DEFAULT_THRESHOLD`, with no bound.
            coverage: The fraction of prediction sets that must contain the true class.
            refit_temperature: Fit the temperature on a random quarter of the patients, and the
                prediction sets on the others. The threshold uses all images either way, because
                the uncertainty is independent of the temperature.
            source: The dataset and split, for `format_summary`.
            groups: Each image's patient, of shape (N,). `None` means independent images.
            max_hesitation: The limit at the training site. It rises for a sample that is further
                from the training data.
            flips: The rule with which `outputs` were computed.

        Returns:
            The calibration.

        Raises:
            InputError: If `coverage` is invalid, or the sample cannot support `target`.
        """
        if not 0 < coverage < 1:
            raise InputError(f"`coverage` must be between 0 and 1. Received: coverage={coverage!r}")
        group_indices = index_groups(groups, len(labels))
        sizes = np.bincount(group_indices)
        group_ranks = np.argsort(np.random.default_rng(0).permutation(len(sizes)))[group_indices]
        hesitation = np.nan_to_num(outputs["hesitation"], nan=1) if len(labels) else np.ones(1)
        calibration = cls(
            source=source,
            images=len(labels),
            temperature=1.0,
            target=target,
            threshold=DEFAULT_THRESHOLD,
            bound=None,
            coverage=coverage,
            set_floor=0.0,
            usual_hesitation=float(np.quantile(hesitation, 1 - DRIFT_TAIL)),
            patients=None if groups is None else len(sizes),
            images_per_patient=compute_weighted_size(sizes),
            max_hesitation=select_max_hesitation(hesitation, max_hesitation),
            flips=flips,
        )
        if labels.ndim == 2:
            # The findings determine the errors, so a bound on errors needs other patients.
            is_divided = target is not None and target.kind != "refer"
            is_fitted = group_ranks < len(sizes) // (2 if is_divided else 1)
            findings = Findings.fit(outputs["logits"][is_fitted], labels[is_fitted])
            calibration = replace(calibration, findings=findings)
            outputs, excluded = calibration.adjust_outputs(outputs), is_fitted & is_divided
        else:
            is_fitted = group_ranks < (len(sizes) // 4 if refit_temperature else 0)
            calibration = calibration._fit_probabilities(outputs, labels, group_indices, is_fitted)
            excluded = np.zeros(len(labels), bool)
        calibration = calibration._fit_threshold(outputs, labels, class_names, groups, excluded)
        referred_count = calibration.should_refer(outputs).sum()
        return replace(calibration, referred_fraction=float(referred_count / max(len(labels), 1)))

    def _fit_probabilities(
        self, outputs: Outputs, labels: np.ndarray, groups: np.ndarray, is_fitted: np.ndarray
    ) -> Calibration:
        """Fit the temperature where `is_fitted`, and the prediction sets on the other images."""
        logits = compute_log(outputs["probabilities"][is_fitted])
        scaled = replace(self, temperature=fit_temperature(logits, labels[is_fitted]))
        scores = scaled.adjust_outputs(outputs)["probabilities"][np.arange(len(labels)), labels]
        floor = compute_conformal_threshold(scores[~is_fitted], self.coverage, groups[~is_fitted])
        return replace(scaled, set_floor=floor)

    def _fit_threshold(
        self,
        outputs: Outputs,
        labels: np.ndarray,
        class_names: Sequence[str],
        groups: np.ndarray | None,
        excluded: np.ndarray,
    ) -> Calibration:
        if self.target is None:
            return self
        outputs = {name: values[~excluded] for name, values in outputs.items()}
        groups = None if groups is None else groups[~excluded]
        try:
            threshold, bound = select_threshold(
                self.target, outputs, labels[~excluded], class_names, groups, self.max_hesitation
            )
        except InputError as error:
            if excluded.any():
                note = "Half of the calibration set fits the findings, and is not counted."
                raise InputError(f"{str(error).rstrip('.')}. {note}") from error
            raise
        return replace(self, threshold=threshold, bound=bound)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Calibration:
        """Create a calibration from one entry of `calibration.json`, in any format version."""
        types: dict[str, type] = {"target": Target, "flips": Flips, "findings": Findings}
        nested = {name: types[name](**record[name]) for name in types if record.get(name)}
        return cls(**{**record, **nested})

    def to_dict(self) -> dict[str, Any]:
        """Return the calibration as one entry of `calibration.json`."""
        return asdict(self)

    def format_summary(self) -> str:
        """Describe the referral rule, the fraction that it refers and its confidence bound."""
        rule = (
            f"Images that have an uncertainty above {self.threshold:.3g} "
            f"or are {OOD_REASON} are referred"
        )
        patients = "" if self.patients is None else f" of {self.patients:,} patients"
        sample = f"the calibration set ({self.images:,} images{patients}; {self.source})"
        if self.referred_fraction is None:
            return (
                f"{rule}. The referred fraction of {sample} was not recorded, and its bound "
                "can be invalid: run `keras-fanl calibrate` to compute both."
            )
        sentences = [f"{rule}: {self.referred_fraction:.1%} of {sample}."]
        if self.target is None or self.bound is None:
            sentences.append("That set is too small to fit a threshold.")
        else:
            if self.target.kind == "refer" and self.referred_fraction > self.target.value + 1e-9:
                sentences.append(f"More images than the target are {OOD_REASON}.")
            population = "independent images" if self.patients is None else "new patients"
            sentences.append(
                f"With 95% confidence, for {population} from the same source, "
                f"{self.target.format_bound(self.bound)}."
            )
        if self.set_floor == 0 and self.findings is None:
            sentences.append(
                "With this calibration set, prediction sets must contain every class to contain "
                f"the true class with {100 * self.coverage:g}% probability."
            )
        return " ".join(sentences)

    def should_refer(self, outputs: Mapping[str, Any]) -> Any:
        """Apply `thresholds.should_refer` with this threshold, to arrays or tensors."""
        return should_refer(outputs, self.threshold, self.max_hesitation)

    def adjust_outputs(self, outputs: Mapping[str, Any], xp: ModuleType = np) -> dict[str, Any]:
        """Calibrate a model's outputs. Only the temperature changes adjusted outputs again.

        Args:
            outputs: The model's outputs for N images, as arrays or tensors.
            xp: Their array namespace: `numpy` or `keras.ops`.

        Returns:
            `outputs` with calibrated `probabilities`, and `refer` of shape (N,). A multi-label
            task also gets the results of `Findings.compute_outputs`.
        """
        hesitation = outputs["hesitation"]
        ood_weights = (hesitation / (hesitation + self.max_hesitation))[:, None]
        if self.findings:
            adjusted = self.findings.compute_outputs(outputs["logits"], hesitation, ood_weights, xp)
        else:
            probabilities = apply_temperature(outputs["probabilities"], self.temperature, xp)
            if self.max_hesitation < MAX_HESITATION:  # The head has applied that limit itself.
                probabilities = limit_confidence(probabilities, 1 - OOD_PENALTY * ood_weights, xp)
            adjusted = {"probabilities": probabilities}
        adjusted = {**outputs, **adjusted}
        return adjusted | {"refer": self.should_refer(adjusted)}

    def compute_decisions(
        self, outputs: Outputs, class_names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Convert a model's outputs to decisions.

        Args:
            outputs: The model's outputs for N images.
            class_names: One name for each class.

        Returns:
            The result of `adjust_outputs`, with a `reason` of shape (N,). Unless the task is
            multi-label, also a boolean `prediction_set` of shape (N, classes).
        """
        outputs = self.adjust_outputs(outputs)
        probabilities, hesitation = outputs["probabilities"], outputs["hesitation"]
        names = np.array(list(class_names), object)
        is_typical = (hesitation <= self.max_hesitation) & (hesitation < outputs["non_membership"])
        rows = outputs["refer"] & is_typical
        reason = np.where(outputs["refer"], OOD_REASON, "").astype(object)
        if self.findings:
            errors = np.abs(outputs["findings"][rows] - probabilities[rows])
            reason[rows] = "uncertain about " + names[errors.argmax(axis=1)]
            return outputs | {"reason": reason}
        predicted = outputs["logits"].argmax(axis=1)
        is_predicted = predicted[:, None] == np.arange(len(class_names))
        alternative = np.where(is_predicted, -1, outputs["support"])[rows].argmax(axis=1)
        reason[rows] = "ambiguous between " + names[predicted[rows]] + " and " + names[alternative]
        is_excluded = probabilities < self.set_floor  # False for NaN
        return outputs | {"reason": reason, "prediction_set": is_predicted | ~is_excluded}

    def has_drifted(self, outlier_count: int | np.ndarray, image_count: int | np.ndarray) -> bool:
        """Apply `drift.detect_drift` to a batch whose outliers exceed `usual_hesitation`."""
        return detect_drift(outlier_count, image_count, self.images, self.images_per_patient)


def fit_default_calibration(
    outputs: Outputs,
    labels: np.ndarray,
    class_names: Sequence[str],
    source: str = "",
    groups: np.ndarray | None = None,
    **settings: Any,
) -> Calibration:
    """Call `Calibration.fit` with `DEFAULT_TARGET`, or with none if the sample is too small."""
    target = DEFAULT_TARGET if len(labels) * DEFAULT_TARGET.value >= 1 else None
    return Calibration.fit(
        outputs, labels, class_names, target, source=source, groups=groups, **settings
    )
