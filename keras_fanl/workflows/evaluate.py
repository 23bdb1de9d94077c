"""Evaluate a run on labelled images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fanl.datasets.sources import Data
from keras_fanl.datasets.subgroups import find_subgroups
from keras_fanl.report import spreadsheets
from keras_fanl.report.page import render_report
from keras_fanl.runs.audit import audit_samples
from keras_fanl.runs.evaluation import (
    UncertaintyEvaluator,
    get_subset_size,
    score_patients,
    score_predictions,
    score_subgroup,
)
from keras_fanl.runs.holdout import load_evaluation_set
from keras_fanl.runs.ood import load_ood_images
from keras_fanl.runs.run import RunLike, load
from keras_fanl_runtime import run_layout
from keras_fanl_runtime.filesystem import to_json
from keras_fanl_runtime.outputs import check_replaceable, write_output_text

MAX_QUICK_AUDIT_SIZE = 5000  # Of the training split
OUTPUT_FILES = (
    run_layout.EVALUATION_FILE,
    run_layout.PREDICTIONS_FILE,
    run_layout.LABEL_ERRORS_FILE,
    run_layout.OUTLIERS_FILE,
    run_layout.REPORT_FILE,
)


def evaluate(
    run: RunLike,
    data: Data | None = None,
    *,
    split: str | None = None,
    by: str | Sequence[str] = (),
    ensemble: Sequence[RunLike] = (),
    foreign: Data | None = None,
    quick: bool = False,
    out: str | os.PathLike[str] | None = None,
    **reading_settings: Any,
) -> dict[str, Any]:
    """Evaluate a run, and write `report.html`, `evaluation.json` and CSV files of the images.

    The CSV files are `predictions.csv`, `label_errors.csv` and `outliers.csv`. The last two also
    cover the training split if `data` is the run's dataset.

    Images that trained or calibrated the run are excluded, and so are the other images of their
    patients. Confidence intervals treat patients as the independent units if they are known.

    Args:
        run: A run or its directory.
        data: Labelled images. Defaults to the run's dataset.
        split: Defaults to `test`, or else to the split that `data` has.
        by: One or more columns of the manifest `data`. Each of their values is scored too.
        ensemble: Other runs. Their average with `run` is reported as a baseline. Images
            that they have used are excluded too.
        foreign: Out-of-distribution images. Defaults to crops of two photographs.
        quick: Skip MC dropout and the corrupted and out-of-distribution images, which take most
            of the time, and check at most 5,000 training labels.
        out: The output directory. Defaults to the run directory.
        **reading_settings: Fields of `datasets.Reading` for `data`, such as `label_column`.

    Returns:
        The content of `evaluation.json`, with NaN for `null`.

    Raises:
        InputError: If `data` does not match the run or has no unused image, if `by` is not one
            of its columns, or if an output file exists and is not an unmodified earlier
            output.

    Example:
        ```python
        results = keras_fanl.evaluate("runs/scans", "new-site", quick=True)
        low, high = results["intervals"]["auc"]
        ```
    """
    run = load(run)
    output_directory = run.resolve_output_directory(out)
    check_replaceable(*(output_directory / name for name in OUTPUT_FILES))
    members = [load(member) for member in ensemble]
    held_out, excluded_count = load_evaluation_set(run, data, split, reading_settings, members)
    partitions = {
        column: find_subgroups(held_out.provenance, list(held_out.names), column)
        for column in ([by] if isinstance(by, str) else by)
    }
    is_full = run.calibration is not None and not quick
    ood_set = load_ood_images(run, foreign, get_subset_size(run)) if is_full else None

    outputs, has_patients = run.predict(held_out.images), held_out.unit == "patient"
    results: dict[str, Any] = {
        "data": {
            "name": held_out.name,
            "split": held_out.split,
            "left_out": excluded_count,
            "unit": held_out.unit,
            "patients": len(np.unique(held_out.group_ids)) if has_patients else None,
        },
        **score_predictions(run, outputs, held_out.labels, held_out.group_ids),
    }
    if has_patients:
        results["by_patient"] = score_patients(run, outputs, held_out)
    if partitions:
        results["by"] = {
            column: {name: score_subgroup(run, outputs, held_out, x) for name, x in parts.items()}
            for column, parts in partitions.items()
        }
    curves = {}
    if run.calibration:
        evaluator = UncertaintyEvaluator(run, members, held_out, outputs, quick)
        results["referral"]["rule"] = run.calibration.format_summary()
        results["scores"], curves = evaluator.evaluate_scores(), evaluator.curves
        if is_full:
            results["shifts"] = evaluator.evaluate_corruptions()
        if ood_set:
            results["foreign"] = evaluator.evaluate_ood_detection(*ood_set)
    max_audit_size = MAX_QUICK_AUDIT_SIZE if quick else None
    audits = audit_samples(run, held_out, outputs["probabilities"], max_audit_size)
    results["audit"] = {audit.samples.split: audit.count_flags() for audit in audits}

    contents = (
        to_json(results),
        spreadsheets.format_predictions(held_out, outputs, run.class_names),
        spreadsheets.format_label_errors(audits, run.class_names),
        spreadsheets.format_outliers(audits, run.class_names),
        render_report(run, results, held_out, outputs, curves, audits),
    )
    for name, content in zip(OUTPUT_FILES, contents, strict=True):
        write_output_text(output_directory / name, content)
    return results
