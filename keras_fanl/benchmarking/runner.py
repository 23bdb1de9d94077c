"""Run every variant with every seed, and resume after an interruption."""

import logging
import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fanl import report
from keras_fanl.benchmarking.costs import estimate_run_seconds, measure_costs
from keras_fanl.benchmarking.records import Row, read_records, write_records
from keras_fanl.benchmarking.summary import OUTPUT_FILES, Summary, summarize
from keras_fanl.benchmarking.trial import Trial, run_trial
from keras_fanl.benchmarking.variants import SEEDS, STUDIES, VARIANTS, configure_variant
from keras_fanl.datasets import Dataset
from keras_fanl.datasets.sources import Data
from keras_fanl.runs.leakage import remove_leaks
from keras_fanl.runs.run import read_model
from keras_fanl.training import Config
from keras_fanl.training.distribution import Devices, select_devices
from keras_fanl.training.model_factory import build_network, log_training_plan
from keras_fanl_runtime.errors import InputError, check_choice, check_integer
from keras_fanl_runtime.filesystem import claim_directory, lock_directory
from keras_fanl_runtime.outputs import check_replaceable, write_output
from keras_fanl_runtime.run_layout import CACHE_DIRECTORY

logger = logging.getLogger("keras_fanl")
RECORDS_FILE = "runs.csv"
SETTINGS_FILE = "benchmark.json"
HEATMAPS_FILE = "heatmaps.png"
MODELS_DIRECTORY = "models"
PREDICTIONS_DIRECTORY = "predictions"


def benchmark(
    data: Data | None,
    out: str | os.PathLike[str],
    *,
    variants: str | Sequence[str] = "comparison",
    seeds: Sequence[int] = SEEDS,
    split: str = "test",
    predictions: bool = False,
    config: Any = None,
    devices: str | Devices | None = None,
    **settings: Any,
) -> Summary:
    """Train and score variants with the same recipe, splits and, for each seed, data order.

    Args:
        data: The dataset, as in `keras_fanl.train`.
        out: The output directory for `runs.csv` and its tables. Finished runs are not repeated.
        variants: Keys of `benchmarking.VARIANTS` and `benchmarking.STUDIES`.
        seeds: The seeds of each variant. Defaults to the paper's, 1001 to 1005.
        split: The split to score: `"test"`, or `"val"` during model selection.
        predictions: Whether to write each run's probabilities for `medmnist.Evaluator`. If
            `False`, copies of training images are excluded from the other splits.
        config: A `Config` or the path of a TOML file, as in `keras_fanl.train`.
        devices: The devices to train on, as in `keras_fanl.train`.
        **settings: Overrides of `config`, as in `keras_fanl.train`.

    Returns:
        The summary of all runs in `out`.

    Raises:
        InputError: If an argument is invalid, if `out` contains a benchmark with different data or
            settings, or if a file that this function did not write would be replaced.

    Example:
        ```python
        summary = keras_fanl.benchmark("digits", "runs/compared", variants=["fanl", "cbam"])
        print(summary.differences["cbam"])
        ```
    """
    check_choice("split", split, ("val", "test"))
    runs = _list_runs([variants] if isinstance(variants, str) else variants, seeds)
    directory, base_config = Path(out), Config.resolve(config, **settings)
    selected_devices = select_devices(devices)
    if base_config.from_run:
        raise InputError(
            f"`benchmark` does not support `from_run`. Received: from_run={base_config.from_run!r}"
        )
    if selected_devices.worker_count > 1:
        raise InputError(
            f"`benchmark` runs in one process. Received: {selected_devices.worker_count} workers"
        )
    with lock_directory(directory):
        dataset = base_config.load_data(data, directory / CACHE_DIRECTORY)
        if not predictions:  # `medmnist.Evaluator` requires a row for every image of the split.
            dataset = remove_leaks(dataset)
        dataset.split(split)  # Raises if the dataset has no such split.
        # Each run sets these fields, so they do not identify the benchmark.
        recipe = replace(base_config.recipe, normalize_fanl=False)
        base_config = replace(base_config, data=None, seed=0, attention="fanl", recipe=recipe)
        log_training_plan(base_config, dataset, selected_devices)
        records_path = directory / RECORDS_FILE
        rows = read_records(records_path) if records_path.exists() else []
        finished = {(row["variant"], row["seed"]) for row in rows}
        pending = {run: configure_variant(base_config, *run) for run in runs if run not in finished}
        variant_configs = {variant: run_config for (variant, _), run_config in pending.items()}
        for run_config in variant_configs.values():
            build_network(run_config, dataset)  # Reject invalid settings before any training.
        identity = [dataset.sha256, split, base_config.to_toml()]
        claim_directory(directory / SETTINGS_FILE, identity, (CACHE_DIRECTORY,))
        new_variants = variant_configs.keys() - {row["variant"] for row in rows}
        check_replaceable(
            *(directory / name for name in (RECORDS_FILE, HEATMAPS_FILE, *OUTPUT_FILES)),
            *(_get_model_path(directory, variant) for variant in new_variants),
        )

        for index, ((variant, seed), run_config) in enumerate(pending.items()):
            _log_progress(index, len(pending), variant, run_config, dataset, rows)
            keras.utils.clear_session()
            checkpoint_path = directory / f".keras-fanl-{variant}-{seed}.npz"
            trial = run_trial(run_config, dataset, split, selected_devices, checkpoint_path)
            if all(row["variant"] != variant for row in rows):
                with write_output(_get_model_path(directory, variant)) as temporary:
                    trial.model.save(temporary)
            if predictions:
                _write_predictions(directory, f"{variant}-{seed}", dataset.name, trial)
            costs = measure_costs(trial.network)
            rows.append({"variant": variant, "seed": seed, **costs, **trial.row})
            write_records(records_path, rows)
            checkpoint_path.unlink()

        summary = summarize(records_path)
        summary.save(directory)
        _write_fusion_heatmaps(directory, dataset)
        return summary


def _list_runs(names: Sequence[str], seeds: Sequence[int]) -> list[tuple[str, int]]:
    """Return `(variant, seed)` pairs ordered by seed, so that a partial benchmark is balanced."""
    for name in names:
        check_choice("variants", name, (*STUDIES, *VARIANTS))
    for seed in seeds:
        check_integer("seeds", seed, minimum=0)
    if not (len(names) and len(seeds)):
        raise InputError(
            f"`variants` and `seeds` must not be empty. Received: variants={names}, seeds={seeds}"
        )
    variants = [variant for name in names for variant in STUDIES.get(name, (name,))]
    return list(dict.fromkeys((variant, seed) for seed in seeds for variant in variants))


def _log_progress(
    index: int, run_count: int, variant: str, config: Config, dataset: Dataset, rows: list[Row]
) -> None:
    if rows:
        run_seconds = statistics.mean(row["seconds"] for row in rows)
    else:
        run_seconds = estimate_run_seconds(config, dataset)
    remaining = timedelta(seconds=round(run_seconds * (run_count - index)))
    logger.info(
        "Run %d of %d: %s, seed %d. Estimated time remaining: %s.",
        *(index + 1, run_count, variant, config.seed, remaining),
    )


def _get_model_path(directory: Path, variant: str) -> Path:
    return directory / MODELS_DIRECTORY / f"{variant}.keras"


def _write_predictions(directory: Path, run_name: str, dataset_name: str, trial: Trial) -> None:
    """Write probabilities in MedMNIST's format: no header, and the scores in the file name."""
    flag = Path(dataset_name).stem.removesuffix("_30k")  # The subset has the full test split.
    scores = f"[AUC]{trial.row['auc']:.3f}_[ACC]{trial.row['accuracy']:.3f}"
    path = (
        directory / PREDICTIONS_DIRECTORY / f"{flag}_{trial.row['split']}_{scores}@{run_name}.csv"
    )
    table = np.column_stack([np.arange(len(trial.probabilities)), trial.probabilities])
    with write_output(path) as temporary:
        np.savetxt(temporary, table, "%.9g", delimiter=",")


def _write_fusion_heatmaps(directory: Path, dataset: Dataset) -> None:
    """Plot the gates with learned and with fixed α, β and γ, if both variants have a model."""
    paths = {variant: _get_model_path(directory, variant) for variant in ("fanl", "fixed-fusion")}
    if all(path.exists() for path in paths.values()):
        models = {variant: read_model(path) for variant, path in paths.items()}
        figure = report.gates(models, dataset.split("val").images[:3], dataset.pixel_range)
        with write_output(directory / HEATMAPS_FILE) as temporary:
            figure.savefig(temporary, dpi=150)
