"""Classification tasks: their targets, activation and label decoding."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import numpy as np

MISSING_LABEL = -1  # A multi-label entry that is excluded from the loss and the metrics.


class Task(StrEnum):
    """The type of a classification problem. Each member equals its name as a string.

    Multi-label tasks have labels of shape (N, classes). The others have class indices of
    shape (N,).
    """

    MULTI_CLASS = "multi-class"
    BINARY = "binary"
    ORDINAL = "ordinal"
    MULTI_LABEL = "multi-label"

    @property
    def is_multi_label(self) -> bool:
        """Whether a sample can belong to several classes."""
        return self is Task.MULTI_LABEL

    @property
    def activation(self) -> str:
        """The name of the Keras activation from logits to probabilities."""
        return "sigmoid" if self.is_multi_label else "softmax"

    def make_targets(self, labels: np.ndarray, class_count: int, smoothing: float) -> np.ndarray:
        """Return float32 training targets of shape (N, class_count).

        Ordinal labels are smoothed towards the adjacent grades. Multi-label targets are not
        smoothed, because `smoothing` can exceed the prevalence of a rare finding.
        """
        if self.is_multi_label:
            return labels.astype("float32")
        distance = np.abs(np.arange(class_count) - labels[:, None])
        prior = distance == 1 if self is Task.ORDINAL else np.ones_like(distance)
        prior = prior / prior.sum(axis=1, keepdims=True)
        return ((1 - smoothing) * (distance == 0) + smoothing * prior).astype("float32")

    def predict_labels(self, logits: np.ndarray) -> np.ndarray:
        """Return the labels that `logits` of shape (N, classes) predict."""
        return logits > 0 if self.is_multi_label else logits.argmax(axis=1)

    def to_indicators(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Return a boolean (N, class_count) matrix of class membership."""
        return labels == 1 if self.is_multi_label else labels[:, None] == np.arange(class_count)

    def decode_outputs(
        self,
        logits: np.ndarray,
        probabilities: np.ndarray,
        class_names: Sequence[str],
        findings: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Return each sample's predicted `label` as text, and its `probability`.

        A multi-label `label` joins the findings with "; ", and its `probability` is that of the
        least confident binary decision. `findings` are the decisions, if they are calibrated.
        """
        names = np.array(class_names, object)
        labels = self.predict_labels(logits) if findings is None else findings
        if self.is_multi_label:
            return {
                "label": np.array(["; ".join(names[row]) for row in labels], object),
                "probability": np.where(labels, probabilities, 1 - probabilities).min(axis=1),
            }
        return {
            "label": names[labels],
            "probability": probabilities[np.arange(len(labels)), labels],
        }


def find_errors(outputs: Mapping[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return the mask of the samples with a wrong class or with any wrong finding, of shape (N,).

    Args:
        outputs: A model's outputs or the result of `Run.predict`, for N samples.
        labels: Class indices of shape (N,), or indicators of shape (N, classes).
    """
    if labels.ndim == 1:
        return Task.MULTI_CLASS.predict_labels(outputs["logits"]) != labels
    findings = outputs.get("findings", Task.MULTI_LABEL.predict_labels(outputs["logits"]))
    return ((findings != labels) & (labels != MISSING_LABEL)).any(axis=1)
