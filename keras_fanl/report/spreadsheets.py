"""The CSV files of an evaluation, with one row for each image."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fanl.datasets.samples import format_groups
from keras_fanl.runs.audit import SplitAudit
from keras_fanl.runs.holdout import HeldOutSet
from keras_fanl_runtime.calibration import Outputs
from keras_fanl_runtime.listing.cells import format_cell
from keras_fanl_runtime.tasks import MISSING_LABEL

type Columns = dict[str, Any]  # An array or a list of N values, by header
PROBABILITY_PREFIX = "probability:"


def format_labels(labels: np.ndarray, class_names: Sequence[str]) -> list[str]:
    """Return each sample's class name, or its findings joined by "; " as `Run.predict` does."""
    names = np.array(class_names, object)
    if labels.ndim == 1:
        return names[labels].tolist()
    return ["; ".join(names[row == 1]) for row in labels]


def format_predictions(samples: HeldOutSet, outputs: Outputs, class_names: Sequence[str]) -> str:
    """Return the content of `predictions.csv`, in the order of `samples`."""
    columns = _identify_samples(samples)
    columns["true_label"] = format_labels(samples.labels, class_names)
    for name in "label", "probability", "uncertainty", "refer":
        columns[name] = outputs.get(name, [""] * len(samples.labels))
    for name, values in zip(class_names, outputs["probabilities"].T, strict=True):
        columns[PROBABILITY_PREFIX + name] = values
    if (is_missing := samples.labels == MISSING_LABEL).any():
        columns["unlabeled"] = format_labels(is_missing, class_names)
    return _format_csv(columns, np.arange(len(samples.labels)))


def format_label_errors(audits: Sequence[SplitAudit], class_names: Sequence[str]) -> str:
    """Return the content of `label_errors.csv`, with the least probable label first."""
    columns = _concatenate_columns(
        [
            _describe_audited(audit.samples, class_names)
            | {
                "suggested_label": format_labels(audit.suggested_labels, class_names),
                "label_probability": audit.label_probabilities,
                "flagged": audit.is_label_error,
            }
            for audit in audits
        ]
    )
    return _format_csv(columns, np.argsort(columns["label_probability"], kind="stable"))


def format_outliers(audits: Sequence[SplitAudit], class_names: Sequence[str]) -> str:
    """Return the content of `outliers.csv`, with the highest score first."""
    columns = _concatenate_columns(
        [
            _describe_audited(audit.samples, class_names)
            | {"outlier_score": audit.outlier_scores, "flagged": audit.is_outlier}
            for audit in audits
        ]
    )
    return _format_csv(columns, np.argsort(np.negative(columns["outlier_score"]), kind="stable"))


def _identify_samples(samples: HeldOutSet) -> Columns:
    groups = format_groups(samples.metadata.patients, samples.provenance)
    return {"file": samples.names, "group": groups}


def _describe_audited(samples: HeldOutSet, class_names: Sequence[str]) -> Columns:
    splits, labels = [samples.split] * len(samples.labels), samples.labels
    return _identify_samples(samples) | {
        "split": splits,
        "label": format_labels(labels, class_names),
    }


def _concatenate_columns(parts: Sequence[Columns]) -> Columns:
    return {name: [value for part in parts for value in part[name]] for name in parts[0]}


def _format_csv(columns: Columns, order: np.ndarray) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(format_cell, columns))
    writer.writerows([_format_value(x[index]) for x in columns.values()] for index in order)
    # A file name that is not valid UTF-8 is decoded with surrogates, which cannot be written.
    return buffer.getvalue().encode(errors="backslashreplace").decode()


def _format_value(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    return "" if isinstance(value, float) and math.isnan(value) else format_cell(value)
