"""Format evaluation results as text tables, for both the terminal and the HTML report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

type Table = list[list[str]]  # The first row is the header.
type Columns = Mapping[str, tuple[str, str]]  # The title and format specification, by result key

NO_INTERVAL = "too few to estimate"
# A quantity has the same precision wherever it appears.
PERCENT, DECIMAL, COUNT = ".1%", ".3f", ","
OVERALL: Columns = {
    "accuracy": ("Accuracy", PERCENT),
    "balanced_accuracy": ("Balanced accuracy", PERCENT),
    "auc": ("AUC", DECIMAL),
    "macro_f1": ("Macro F1", DECIMAL),
    "weighted_kappa": ("Weighted kappa", DECIMAL),
}
PROBABILITIES: Columns = {
    "ece": ("Calibration error (ECE)", DECIMAL),
    "brier": ("Brier score", DECIMAL),
    "nll": ("Negative log-likelihood", DECIMAL),
}
PER_CLASS: Columns = {
    "support": ("Images", COUNT),
    "sensitivity": ("Sensitivity", PERCENT),
    "specificity": ("Specificity", PERCENT),
    "auc": ("AUC", DECIMAL),
}
PREDICTIVE_VALUES: Columns = {
    "precision": ("Precision", PERCENT),
    "npv": ("NPV", PERCENT),
    "f1": ("F1", DECIMAL),
    "pr_auc": ("PR-AUC", DECIMAL),
}
REFERRAL: Columns = {
    "images": ("Images", COUNT),
    "referred": ("Referred", COUNT),
    "missed": ("Missed", COUNT),
    "accepted_accuracy": ("Accuracy if accepted", PERCENT),
    "set_coverage": ("True class in set", PERCENT),
    "set_size": ("Set size", ".2f"),
}
SCORES: Columns = {
    "passes": ("Passes", ".3g"),
    "auroc": ("Error AUROC", DECIMAL),
    "aurc": ("AURC", PERCENT),
    "accuracy": ("Accuracy", PERCENT),
    "accuracy_at_80": ("At 80% coverage", PERCENT),
    "accuracy_at_50": ("At 50% coverage", PERCENT),
}
AUDIT: Columns = {
    "images": ("Images checked", COUNT),
    "label_errors": ("Likely label errors", COUNT),
    "outliers": ("Outliers", COUNT),
}
MAIN_SCORES = ("verdict", "max-softmax", "logit margin", "MC dropout", "ensemble", "π, mean")


def build_tables(results: dict[str, Any]) -> dict[str, Table]:
    """Return the tables for the result of `evaluate` by title, with the clinical ones first."""
    tables = _build_result_tables(results, "Images")
    if "metrics" in (patients := results.get("by_patient", {})):
        patient_tables = _build_result_tables(patients, "Patients")
        tables |= {f"{title} (patients)": table for title, table in patient_tables.items()}
    for column, subgroups in results.get("by", {}).items():
        tables[get_subgroup_title(column)] = _build_subgroup_table(column, subgroups, results)
    tables["Images to review"] = _build_table("Split", results["audit"], AUDIT)
    if "shifts" in results:
        tables["Corruptions"] = _build_corruption_table(results["shifts"])
    tables["Probabilities"] = _build_overall_table(results, PROBABILITIES)
    if "scores" in results:
        tables["Uncertainty scores"] = _build_score_table(results)
    if "shifts" in results:
        tables["Error AUROC under corruptions"] = _build_corrupted_score_table(results)
    return tables


def get_subgroup_title(column: str) -> str:
    """Return the title of the table for a manifest column, which no other table can have."""
    return f"By “{column}”"


def format_number(value: float | None, specification: str) -> str:
    """Format `value`, or return a dash if it is undefined."""
    return format(value, specification) if value is not None and math.isfinite(value) else "–"


def format_interval(interval: Sequence[float], specification: str, separator: str = "–") -> str:
    """Format `[low, high]`, or return `NO_INTERVAL` if it is undefined."""
    if not all(map(math.isfinite, interval)):
        return NO_INTERVAL
    return separator.join(format(limit, specification) for limit in interval)


def _build_result_tables(results: dict[str, Any], unit: str) -> dict[str, Table]:
    """Return the classification and referral tables. `unit` is the title of the counts."""
    metrics, class_intervals = results["metrics"], results["intervals"]["per_class"]
    classes, per_class = metrics["per_class"], {**PER_CLASS, "support": (unit, COUNT)}
    tables = {
        "Overall": _build_overall_table(results, OVERALL),
        "By class": _build_table("Class", classes, per_class, class_intervals),
        "Predictive values": _build_table("Class", classes, PREDICTIVE_VALUES, class_intervals),
    }
    if "confusion_matrix" in metrics:
        tables["Confusion matrix"] = _build_confusion_table(metrics)
    if referral := results.get("referral"):
        columns = {key: column for key, column in REFERRAL.items() if key in referral}
        columns["images"] = unit, COUNT
        _, total_row = _build_table("", {"All": referral}, columns)
        rows = _build_table("True class", referral["per_class"], columns)
        tables["Referrals"] = [*rows, total_row]
    return tables


def _build_subgroup_table(column: str, subgroups: dict[str, Any], results: dict[str, Any]) -> Table:
    columns = {"images": REFERRAL["images"]}
    if results["data"]["patients"] is not None:
        columns["patients"] = "Patients", COUNT
    columns["accuracy"] = OVERALL["accuracy"]
    *other_classes, positive_class = results["metrics"]["per_class"]
    if len(other_classes) == 1 and "confusion_matrix" in results["metrics"]:
        columns["sensitivity"] = f"Sensitivity ({positive_class})", PERCENT
        columns["specificity"] = PER_CLASS["specificity"]
    else:
        columns["balanced_accuracy"] = OVERALL["balanced_accuracy"]
    columns["auc"] = OVERALL["auc"]
    if "referral" in results:
        columns |= {key: REFERRAL[key] for key in ("referred", "missed")}
    rows, intervals = {}, {}
    for name, subgroup in subgroups.items():
        metrics, limits = subgroup["metrics"], subgroup["intervals"]
        rows[name] = metrics["per_class"][positive_class] | metrics | subgroup.get("referral", {})
        rows[name]["patients"] = subgroup["patients"]
        intervals[name] = limits["per_class"][positive_class] | limits
    return _build_table(column, rows, columns, intervals)


def _build_table(
    row_title: str,
    rows: Mapping[str, Any],
    columns: Columns,
    intervals: Mapping[str, Any] | None = None,
) -> Table:
    table = [[row_title, *(title for title, _ in columns.values())]]
    for name, values in rows.items():
        cells = [name]
        for key, (_, specification) in columns.items():
            cell = format_number(values[key], specification)
            if intervals and key in intervals[name] and math.isfinite(values[key]):
                cell += f" ({format_interval(intervals[name][key], specification)})"
            cells.append(cell)
        table.append(cells)
    return table


def _build_overall_table(results: dict[str, Any], rows: Columns) -> Table:
    metrics, intervals = results["metrics"], results["intervals"]
    table = [["Metric", "Value", "95% interval"]]
    for key, (title, specification) in rows.items():
        if key in metrics:
            interval = format_interval(intervals[key], specification) if key in intervals else ""
            table.append([title, format_number(metrics[key], specification), interval])
    return table


def _build_confusion_table(metrics: dict[str, Any]) -> Table:
    table = [["True \\ predicted", *map(str, range(len(metrics["per_class"])))]]
    for index, name in enumerate(metrics["per_class"]):
        title = name if name == str(index) else f"{index}: {name}"
        table.append([title, *map(str, metrics["confusion_matrix"][index])])
    return table


def _build_score_table(results: dict[str, Any]) -> Table:
    scores = results["scores"]
    intervals = {
        name: {key: score["intervals"][key] for key in ("auroc", "aurc")}
        for name, score in scores.items()
    }
    header, *rows = _build_table("Score", scores, SCORES, intervals)
    if "foreign" in results:
        header.append("OOD AUROC")
        for row, name in zip(rows, scores, strict=True):
            row.append(format_number(results["foreign"]["auroc"][name], DECIMAL))
    return [header, *rows]


def _build_corruption_table(shifts: dict[str, Any]) -> Table:
    rows = {
        name: row | {"referred": row["referred"] / row["images"]} for name, row in shifts.items()
    }
    columns = {
        "images": REFERRAL["images"],
        "accuracy": OVERALL["accuracy"],
        "referred": ("Referred", PERCENT),
        "missed": REFERRAL["missed"],
    }
    return _build_table("Corruption", rows, columns)


def _build_corrupted_score_table(results: dict[str, Any]) -> Table:
    names = [name for name in MAIN_SCORES if name in results["scores"]]
    rows = {
        corruption: {"ece": row["ece"]} | {name: row["scores"][name]["auroc"] for name in names}
        for corruption, row in results["shifts"].items()
    }
    columns = {name: (name, DECIMAL) for name in names} | {"ece": ("ECE", DECIMAL)}
    return _build_table("Corruption", rows, columns)
