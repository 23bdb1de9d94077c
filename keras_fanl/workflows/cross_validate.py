"""K-fold cross-validation, for datasets that are too small for one test split."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl.datasets.sources import Data
from keras_fanl.workflows.train import train
from keras_fanl_runtime.errors import InputError, check_integer
from keras_fanl_runtime.filesystem import read_json, to_json
from keras_fanl_runtime.outputs import check_replaceable, write_output_text
from keras_fanl_runtime.run_layout import METRICS_FILE, RECORD_FILE

METRIC_NAMES = ("accuracy", "balanced_accuracy", "auc", "macro_f1", "ece")


def cross_validate(
    data: Data | None, out: str | os.PathLike[str], folds: int, **arguments: Any
) -> dict[str, Any]:
    """Train one run for each fold, so that each image is tested once.

    Args:
        data: As in `train`. Its splits are pooled.
        out: The directory for `metrics.json` and the runs `fold1`, `fold2` and so on.
        folds: The number of folds, at least 2.
        **arguments: Further arguments of `train`.

    Returns:
        For each test metric, its `mean`, its `std` and its value in each of the `folds`.

    Raises:
        InputError: If `out` is a run directory, or for any reason that `train` has.

    Example:
        ```python
        metrics = keras_fanl.cross_validate("scans", "runs/folds", folds=5)
        print(metrics["auc"]["mean"])
        ```
    """
    check_integer("folds", folds, minimum=2)
    if Path(out, RECORD_FILE).exists():
        raise InputError(f"`out` must not contain a {RECORD_FILE}. Received: out='{out}'")
    check_replaceable(Path(out, METRICS_FILE))
    fold_metrics = []
    for fold in range(1, folds + 1):
        run = train(data, Path(out, f"fold{fold}"), fold=(fold, folds), **arguments)
        fold_metrics.append(read_json(run.path / METRICS_FILE)["test"])
    summary = {}
    for name in METRIC_NAMES:
        values = np.array([metrics[name] for metrics in fold_metrics], float)
        summary[name] = {"mean": values.mean(), "std": values.std(ddof=1), "folds": values}
    write_output_text(Path(out, METRICS_FILE), to_json({"test": summary}))
    return summary
