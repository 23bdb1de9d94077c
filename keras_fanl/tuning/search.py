"""Run a resumable hyperparameter search, and retrain its best trials with new seeds."""

import logging
import math
import os
import time
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner import oracles

from keras_fanl.callbacks.summary_writer import SummaryWriter
from keras_fanl.datasets.sources import Data
from keras_fanl.training import Config
from keras_fanl.training.distribution import Devices, select_devices
from keras_fanl.training.model_factory import plan_training
from keras_fanl.tuning.hypermodel import FANLHyperModel
from keras_fanl.tuning.result import BASELINE, SearchResult
from keras_fanl_runtime.errors import InputError, check_choice, check_integer
from keras_fanl_runtime.filesystem import (
    claim_directory,
    lock_directory,
    read_json,
    to_json,
)
from keras_fanl_runtime.outputs import check_replaceable, is_own_output, write_output_text
from keras_fanl_runtime.run_layout import CACHE_DIRECTORY, LOGS_DIRECTORY

logger = logging.getLogger("keras_fanl")

ORACLE_CLASSES = {
    "bayesian": oracles.BayesianOptimizationOracle,
    "random": oracles.RandomSearchOracle,
    "hyperband": oracles.HyperbandOracle,
}
SEARCH_FILE, RESULTS_FILE, BEST_CONFIG_FILE = "search.json", "results.json", "best.toml"
TRIALS_DIRECTORY = "trials"
DEFAULT_TRIAL_COUNT = 20
LEADERBOARD_SIZE = 10


def tune(
    data: Data | None,
    out: str | os.PathLike[str],
    *,
    trials: int | None = None,
    minutes: float | None = None,
    tuner: str = "bayesian",
    epochs: int | None = None,
    images: int | None = None,
    top: int = 3,
    repeats: int = 3,
    config: Config | str | os.PathLike[str] | None = None,
    devices: str | Devices | None = None,
    **settings: Any,
) -> SearchResult | None:
    """Tune FANL's hyperparameters, and write the best to `out/best.toml` for `train`.

    Args:
        data: As in `keras_fanl.train`.
        out: The output directory. A search that it already holds is resumed.
        trials: The maximum number of trials, including those of a resumed search. Defaults to 20,
            or to no limit if `minutes` is set.
        minutes: The time after which no new trial starts.
        tuner: `"bayesian"`, `"random"` or `"hyperband"`.
        epochs: The epochs per trial, or Hyperband's maximum. Defaults to a quarter of a full run.
        images: The size of a random subset of the training split to train on. Defaults to all.
        top: The number of best trials to retrain, in addition to the paper's hyperparameters.
        repeats: The number of new seeds with which each of them is retrained.
        config: As in `keras_fanl.train`.
        devices: As in `keras_fanl.train`.
        **settings: As in `keras_fanl.train`.

    Returns:
        The result, or `None` in a worker process of a parallel KerasTuner search.

    Raises:
        InputError: If an argument is invalid, `out` holds other files or another search, an
            output file in it was modified, or every trial fails.

    Example:
        >>> result = keras_fanl.tune("digits", "runs/search", trials=2, top=1, repeats=2)
        >>> run = keras_fanl.train(None, "runs/best", config="runs/search/best.toml")
    """
    check_choice("tuner", tuner, ORACLE_CLASSES)
    check_integer("top", top)
    check_integer("repeats", repeats, minimum=2)
    if trials is not None:
        check_integer("trials", trials)
    if minutes is not None and not minutes > 0:
        raise InputError(f"`minutes` must be positive. Received: minutes={minutes}")
    max_trials = trials or (math.inf if minutes else DEFAULT_TRIAL_COUNT)
    directory = Path(out)
    Config.resolve(config, **settings)  # An invalid setting fails before `out` is created.
    selected_devices, cache = select_devices(devices), directory / CACHE_DIRECTORY
    is_parallel = "KERASTUNER_ORACLE_IP" in os.environ
    is_worker = is_parallel and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")
    with nullcontext() if is_worker else lock_directory(directory):
        if not is_worker:
            check_replaceable(directory / RESULTS_FILE, directory / BEST_CONFIG_FILE)
        hypermodel = FANLHyperModel(
            data, config, images=images, devices=selected_devices, cache=cache, **settings
        )
        base_config = replace(hypermodel.config, data=hypermodel.dataset.source)
        if epochs is None:
            epochs = math.ceil(plan_training(base_config, hypermodel.dataset).epochs / 4)
        hypermodel.config = Config.resolve(hypermodel.config, epochs=epochs)
        if not is_worker:
            _claim_search_directory(directory, hypermodel, tuner, is_parallel)
        oracle = _make_oracle(tuner, base_config.seed, epochs, max_trials, minutes)
        search = _Tuner(oracle, hypermodel, directory=directory, project_name=TRIALS_DIRECTORY)
        search.search(verbose=0)
        if is_worker:
            return None
        result = _retrain_candidates(hypermodel, _rank_trials(oracle), top, repeats, directory)
        values_by_trial = {row["trial"]: row["values"] for row in result.leaderboard}
        best = _make_config(hypermodel, values_by_trial.get(result.winner, {}))
        best_config = Config.resolve(
            base_config, model=best.model, learning_rate=best.recipe.learning_rate
        )
        write_output_text(directory / BEST_CONFIG_FILE, best_config.to_toml())
        return result


class _Tuner(keras_tuner.Tuner):
    """Trains every trial from scratch: a schedule that has decayed to zero cannot be continued."""

    def run_trial(self, trial: Any, **_: Any) -> dict[str, float]:
        keras.utils.clear_session()
        config = self.hypermodel.configured(trial.hyperparameters)
        epochs = trial.hyperparameters.values.get("tuner/epochs", config.recipe.epochs)
        try:
            scores = self.hypermodel.evaluate_config(Config.resolve(config, epochs=epochs))
        except Exception as error:
            logger.warning("Trial %s failed: %s", trial.trial_id, error)
            raise keras_tuner.errors.FailedTrialError(str(error)) from None
        with closing(SummaryWriter(Path(self.directory, LOGS_DIRECTORY, trial.trial_id))) as writer:
            writer.write_hyperparameters({**_get_values(trial), "epochs": epochs}, trial.trial_id)
            writer.write_scalars(scores, epochs)
        logger.info(
            "Trial %s: validation accuracy %.2f%%", trial.trial_id, 100 * scores["val_accuracy"]
        )
        return scores


def _claim_search_directory(
    directory: Path, hypermodel: FANLHyperModel, tuner: str, is_parallel: bool
) -> None:
    identity = [tuner, hypermodel.dataset.sha256, replace(hypermodel.config, data=None).to_toml()]
    # A worker that starts before the chief has already created KerasTuner's directory.
    allowed_names = (CACHE_DIRECTORY, TRIALS_DIRECTORY) if is_parallel else (CACHE_DIRECTORY,)
    if is_parallel and not (directory / SEARCH_FILE).exists():
        check_replaceable(directory / TRIALS_DIRECTORY)
    claim_directory(directory / SEARCH_FILE, identity, allowed_names)


def _make_oracle(
    name: str, seed: int, epochs: int, max_trials: float, minutes: float | None
) -> keras_tuner.Oracle:
    deadline = time.monotonic() + 60 * (minutes or math.inf)

    class BudgetedOracle(ORACLE_CLASSES[name]):  # type: ignore[misc, valid-type]
        def populate_space(self, trial_id: str) -> dict[str, Any]:
            if len(self.trials) >= max_trials or (self.trials and time.monotonic() > deadline):
                return {"status": "STOPPED", "values": None}
            return super().populate_space(trial_id)

    options = {"max_trials": 999}
    if name == "hyperband":
        options = {"max_epochs": epochs, "hyperband_iterations": 999}
    elif name == "bayesian":
        options["num_initial_points"] = 8  # KerasTuner's default of 27 exceeds most budgets.
    # KerasTuner treats `seed=0` as no seed.
    return BudgetedOracle(
        "val_accuracy", seed=seed + 1, max_consecutive_failed_trials=10**6, **options
    )


def _get_values(trial: Any) -> dict[str, Any]:
    """Return the hyperparameters of `trial`, without Hyperband's bookkeeping entries."""
    values = trial.hyperparameters.values
    return {name: value for name, value in values.items() if not name.startswith("tuner/")}


def _rank_trials(oracle: keras_tuner.Oracle) -> list[dict[str, Any]]:
    """Return the best trials with distinct values, which Hyperband repeats across rounds."""
    trials = [oracle.trials[trial_id] for trial_id in sorted(oracle.trials)]
    completed = [trial for trial in trials if trial.status == "COMPLETED"]
    if not completed:
        traceback = next((trial.message for trial in trials if trial.message), "").strip()
        cause = traceback.rpartition("FailedTrialError: ")[2]
        raise InputError(f"Every trial failed. The first error: {cause}")
    rows: dict[frozenset[Any], dict[str, Any]] = {}
    for trial in sorted(completed, key=lambda trial: -trial.score):
        values = _get_values(trial)
        row = {"trial": trial.trial_id, "score": trial.score, "values": values}
        rows.setdefault(frozenset(values.items()), row)
    return list(rows.values())[:LEADERBOARD_SIZE]


def _make_config(hypermodel: FANLHyperModel, values: dict[str, Any]) -> Config:
    hp = keras_tuner.HyperParameters()
    hypermodel.configured(hp)  # Declares the search space with its default values.
    hp.values.update(values)
    return hypermodel.configured(hp)


def _retrain_candidates(
    hypermodel: FANLHyperModel,
    leaderboard: list[dict[str, Any]],
    top: int,
    repeats: int,
    directory: Path,
) -> SearchResult:
    """Retrain the `top` trials and the baseline with new seeds, saving after each run."""
    path = directory / RESULTS_FILE
    saved_scores = read_json(path)["repeats"] if is_own_output(path) else {}
    candidates = {row["trial"]: row["values"] for row in leaderboard[:top]}
    candidates[BASELINE] = {}
    result = SearchResult(
        leaderboard, {name: saved_scores.get(name, [])[:repeats] for name in candidates}
    )
    for name, scores in result.repeats.items():
        while len(scores) < repeats:
            keras.utils.clear_session()
            config = _make_config(hypermodel, candidates[name])
            config = replace(config, seed=config.seed + len(scores) + 1)
            scores.append(hypermodel.evaluate_config(config)["val_accuracy"])
            logger.info("Retrained %s with seed %d: %.2f%%", name, config.seed, 100 * scores[-1])
            write_output_text(path, to_json(asdict(result)))
    write_output_text(path, to_json(asdict(result)))
    return result
