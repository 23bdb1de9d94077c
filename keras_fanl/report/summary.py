"""The report's opening summary, which is in plain language because clinicians read it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from keras_fanl.report.tables import DECIMAL, PERCENT, format_interval, format_number

MIN_IMAGES_FOR_COVERAGE = 5  # 20% of fewer images is less than one image.


def summarize_results(results: dict[str, Any]) -> list[str]:
    """Summarize the result of `evaluate` in a few sentences.

    A sentence ranks classes, subgroups or scores only if their 95% intervals do not overlap.
    """
    return [
        *_describe_accuracy(results),
        *_describe_binary_classes(results),
        *_describe_patients(results),
        *_describe_referral(results),
        *_compare_classes(results),
        *_compare_subgroups(results),
        *_compare_scores(results),
        *_describe_audit(results),
        *_describe_exclusions(results),
    ]


def _describe_accuracy(results: dict[str, Any]) -> Iterator[str]:
    metrics, data = results["metrics"], results["data"]
    sample = _format_count(metrics["images"], "image")
    if data["patients"] is not None:
        sample += f" from {_format_count(data['patients'], 'patient')}"
    if "confusion_matrix" not in metrics:
        sample = f"its yes-or-no answers on {sample}"
    yield (
        f"The model is right on {format_number(metrics['accuracy'], PERCENT)} of {sample} "
        f"({_describe_interval(results['intervals']['accuracy'])})."
    )


def _describe_binary_classes(results: dict[str, Any]) -> Iterator[str]:
    if len(results["metrics"].get("confusion_matrix", ())) != 2:
        return
    clauses = [
        f"{row['sensitivity']:{PERCENT}} of the {row['support']:,} labelled “{name}” "
        f"({_describe_interval(results['intervals']['per_class'][name]['sensitivity'])})"
        for name, row in reversed(results["metrics"]["per_class"].items())
        if row["support"]
    ]
    yield f"It recognises {', and '.join(clauses)}."


def _describe_patients(results: dict[str, Any]) -> Iterator[str]:
    if "metrics" not in (patients := results.get("by_patient", {})):
        return
    metrics = patients["metrics"]
    sample = _format_count(metrics["images"], "patient")
    if "confusion_matrix" not in metrics:
        sample = f"its answers on {sample}"
    if patients["left_out"]:
        sample += " whose images all have the same label"
    yield (
        "With each patient's images combined, it is right on "
        f"{format_number(metrics['accuracy'], PERCENT)} of {sample} "
        f"({_describe_interval(patients['intervals']['accuracy'])})."
    )


def _describe_audit(results: dict[str, Any]) -> Iterator[str]:
    rows = results["audit"].values()
    counts = {
        "possibly wrong label": sum(row["label_errors"] for row in rows),
        "unusual image": sum(row["outliers"] for row in rows),
    }
    if found := [_format_count(count, noun) for noun, count in counts.items() if count]:
        yield f"A person should review {' and '.join(found)} in the data."


def _describe_exclusions(results: dict[str, Any]) -> Iterator[str]:
    if excluded_count := results["data"]["left_out"]:
        yield (
            f"This report leaves out {_format_count(excluded_count, 'image')} that the model had "
            "already used for training or calibration, or whose patient it had used."
        )


def _describe_referral(results: dict[str, Any]) -> Iterator[str]:
    if not (referral := results.get("referral")):
        return
    yield (
        f"As it is set now, it refers {referral['referred'] / referral['images']:{PERCENT}} of "
        f"the images to a person, and lets {_format_count(referral['missed'], 'mistake')} through."
    )
    scope = "" if "confusion_matrix" in results["metrics"] else " in every finding"
    verdict = results["scores"]["verdict"]
    interval = verdict["intervals"]["accuracy_at_80"]
    if referral["images"] >= MIN_IMAGES_FOR_COVERAGE and math.isfinite(interval[0]):
        yield (
            "If a person looks at the 20% that it is least sure of, it is right on "
            f"{verdict['accuracy_at_80']:{PERCENT}} of the rest{scope} "
            f"({_describe_interval(interval)})."
        )


def _compare_classes(results: dict[str, Any]) -> Iterator[str]:
    rows = {name: row for name, row in results["metrics"]["per_class"].items() if row["support"]}
    if len(rows) < 2:
        return
    intervals = {name: results["intervals"]["per_class"][name]["sensitivity"] for name in rows}
    weakest = min(rows, key=lambda name: rows[name]["sensitivity"])
    interval = intervals.pop(weakest)
    if all(interval[1] < low for low, _ in intervals.values()):
        yield (
            f"Its weakest class is “{weakest}”: it finds {rows[weakest]['sensitivity']:{PERCENT}} "
            f"of those {rows[weakest]['support']:,} images ({_describe_interval(interval)})."
        )


def _compare_subgroups(results: dict[str, Any]) -> Iterator[str]:
    for column, subgroups in results.get("by", {}).items():
        intervals = {name: row["intervals"]["accuracy"] for name, row in subgroups.items()}
        intervals = {name: limits for name, limits in intervals.items() if math.isfinite(limits[0])}
        if not intervals:
            continue
        worst = min(intervals, key=lambda name: intervals[name][1])
        best = max(intervals, key=lambda name: intervals[name][0])
        if intervals[worst][1] < intervals[best][0]:
            low, high = (subgroups[name]["metrics"]["accuracy"] for name in (worst, best))
            yield (
                f"It is right less often where {column} is “{worst}” ({low:{PERCENT}}) than where "
                f"it is “{best}” ({high:{PERCENT}})."
            )


def _compare_scores(results: dict[str, Any]) -> Iterator[str]:
    if not (scores := results.get("scores")):
        return
    verdict = scores["verdict"]
    better_aurocs = {
        name: score["auroc"]
        for name, score in scores.items()
        if 0 < score["passes"] <= verdict["passes"]
        and score["intervals"]["auroc"][0] > verdict["intervals"]["auroc"][1]
    }
    if better_aurocs:
        name, auroc = max(better_aurocs.items(), key=lambda item: item[1])
        yield (
            f"On these images, a simpler score ({name}) points to the mistakes better than "
            f"its own uncertainty: AUROC {auroc:{DECIMAL}} against {verdict['auroc']:{DECIMAL}}."
        )


def _describe_interval(interval: Sequence[float]) -> str:
    return f"95% interval: {format_interval(interval, PERCENT, ' to ')}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
