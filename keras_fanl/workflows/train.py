"""Train a classifier and save it as a run directory."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fanl import report
from keras_fanl.backend import skip_graph_optimization
from keras_fanl.callbacks import FANLTensorBoard
from keras_fanl.callbacks.summary_writer import SummaryWriter
from keras_fanl.datasets import Dataset
from keras_fanl.datasets.sources import Data
from keras_fanl.models.preprocessing import add_preprocessing, add_probabilities
from keras_fanl.models.stage_head import replace_head
from keras_fanl.runs.leakage import remove_leaks
from keras_fanl.runs.migration import load_sample_index
from keras_fanl.runs.record import RunRecord, make_record, read_record
from keras_fanl.runs.run import Run, find_run, load
from keras_fanl.runs.sample_index import HashedSamples, Usage
from keras_fanl.runs.staging import can_resume, check_output_directory, stage_run
from keras_fanl.training.class_balance import compute_class_weights
from keras_fanl.training.config import Config, ConfigSource
from keras_fanl.training.distribution import Devices, select_devices
from keras_fanl.training.head_refit import refit_head, should_refit_head
from keras_fanl.training.model_factory import (
    build_network,
    log_training_plan,
    resolve_modality,
)
from keras_fanl.training.progress import ProgressBar
from keras_fanl.training.selection import select_model
from keras_fanl.training.trainer import TrainedNetwork, train_network
from keras_fanl.uncertainty.head import Classifier
from keras_fanl.workflows.finalization import (
    build_classifier,
    calibrate_and_score,
    save_and_verify,
    save_model,
    save_results,
)
from keras_fanl.workflows.resuming import check_resume_data, resolve_resumed_config
from keras_fanl_runtime.filesystem import lock_directory, to_json, write_text
from keras_fanl_runtime.run_layout import (
    CACHE_DIRECTORY,
    CHECKPOINT_FILE,
    CONFIG_FILE,
    DATA_HASH_FILE,
    LOGS_DIRECTORY,
    MODEL_FILE,
    RECORD_FILE,
    STAGING_DIRECTORY,
)

LOGGED_IMAGES = 8


def train(
    data: Data | None,
    out: str | os.PathLike[str],
    *,
    config: ConfigSource = None,
    devices: str | Devices | None = None,
    resume: bool = False,
    overwrite: bool = False,
    verbose: bool = True,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **settings: Any,
) -> Run:
    """Train a classifier, fit its uncertainty head, calibrate it, score it and save it.

    Args:
        data: Anything that `keras_fanl.datasets.load` takes, or `None` for `config.data`.
        out: The run directory, which must be new or empty.
        config: A `Config`, or a TOML file such as an earlier run's `config.toml`.
        devices: `"gpu:N"`, or `"cpu:N"` for logical devices. Defaults to every GPU.
        resume: Whether to continue from the last completed epoch in `out`, with its settings.
            Without a checkpoint, training starts from scratch. A finished run is returned as is.
        overwrite: Whether to replace a run in `out`, once the new run has finished.
        verbose: Whether to show a progress bar.
        callbacks: Keras callbacks. Their `model` is the network from images in [−1, 1] to logits,
            which holds the current weights at each epoch's end.
        **settings: Any field of `Config` or `Recipe`, such as `seed`, `backbone`, `modality` or
            `epochs`; `recipe="best"`; or a model argument, such as `num_clusters=5`.

    Returns:
        The saved run.

    Raises:
        InputError: If a setting, the data or `out` is invalid.
        FloatingPointError: If the loss becomes non-finite.
        RuntimeError: If the saved model, once reloaded, disagrees with the trained model.

    Example:
        ```python
        run = keras_fanl.train("scans", "runs/scans", modality="histology", epochs=20)
        outputs = run.predict(images)
        ```
    """
    out, start_time = Path(out), time.monotonic()
    Config.resolve(config, **settings)  # An invalid setting fails before `out` is created.
    selected_devices, cache = select_devices(devices), out / CACHE_DIRECTORY
    if selected_devices.worker_index:
        run_config, dataset = select_model(data, config, settings, cache)
        dataset, _ = _exclude_used_samples(run_config, dataset, cache)
        return _train_in_memory(out, run_config, dataset, selected_devices, callbacks)

    with lock_directory(out):
        is_resuming = resume and can_resume(out)
        is_finished = resume and not (is_resuming or overwrite) and (out / RECORD_FILE).exists()
        if is_resuming or is_finished:
            saved_path = (out / STAGING_DIRECTORY if is_resuming else out) / CONFIG_FILE
            config, settings = resolve_resumed_config(saved_path, config, settings, out), {}
        if not is_finished:
            check_output_directory(out, overwrite or is_resuming)
        run_config, dataset = select_model(data, config, settings, cache)
        dataset, ancestor_usages = _exclude_used_samples(run_config, dataset, cache)
        if is_finished:
            check_resume_data(read_record(out)["data"]["sha256"], dataset, out)
            return load(out)
        if is_resuming:
            check_resume_data((out / STAGING_DIRECTORY / DATA_HASH_FILE).read_text(), dataset, out)
        with stage_run(out, dataset.sha256, is_resuming) as staging:
            replace(run_config, data=dataset.source).save(staging / CONFIG_FILE)
            callbacks = [*callbacks, ProgressBar()] if verbose else callbacks
            run, metrics = _train_and_save(
                staging, run_config, dataset, selected_devices, callbacks
            )
            save_results(run, metrics, dataset, ancestor_usages)
            run.record["seconds"] = round(time.monotonic() - start_time, 1)
            write_text(staging / RECORD_FILE, to_json(run.record))
    return replace(run, path=out)


def _exclude_used_samples(
    config: Config, dataset: Dataset, cache: Path
) -> tuple[Dataset, list[tuple[Usage, HashedSamples]]]:
    """Return the data without leaks, and the samples that the run's ancestors have used."""
    ancestor_usages = []
    if config.from_run:
        ancestor_usages = load_sample_index(find_run(config.from_run), cache).list_usages()
    split_seed = None if config.fold else config.split_seed
    return remove_leaks(dataset, ancestor_usages, split_seed), ancestor_usages


def _train_and_save(
    directory: Path,
    config: Config,
    dataset: Dataset,
    devices: Devices,
    callbacks: Sequence[keras.callbacks.Callback],
) -> tuple[Run, dict[str, Any]]:
    """Train, write the model and the logs, and return the run with its metrics."""
    log_training_plan(config, dataset, devices)
    network, checkpoint_path = build_network(config, dataset), directory / CHECKPOINT_FILE
    images = _scale_to_unit_range(dataset.split("val").images[:LOGGED_IMAGES], dataset)
    callbacks = [FANLTensorBoard(directory / LOGS_DIRECTORY, images), *callbacks]
    try:
        trained = train_network(
            config,
            dataset,
            devices,
            network=network,
            checkpoint_path=checkpoint_path,
            callbacks=callbacks,
        )
    except FloatingPointError as error:
        if not checkpoint_path.exists():
            raise
        model = add_preprocessing(network, dataset.format)
        save_model(add_probabilities(model, dataset.task), directory)
        message = f"{error} The last finite model is {directory / MODEL_FILE}."
        raise FloatingPointError(message) from error

    with skip_graph_optimization():
        classifier, complete_network = _build_classifier(trained, dataset)
        # Calling the clone would need every worker, but only the chief gets here.
        reference = network if devices.worker_count > 1 else trained.clone.mirror_network()
        classifier = save_and_verify(classifier, complete_network(reference), dataset, directory)
        record = _make_record(config, dataset, trained, devices)
        flip_count = trained.plan.count_flips(dataset.input_shape)
        run, metrics = calibrate_and_score(directory, record, classifier, dataset, flip_count)
    if "confusion_matrix" in metrics["val"]:
        _log_confusion_matrix(run, metrics["val"]["confusion_matrix"], trained.plan.epochs)
    return run, metrics


def _log_confusion_matrix(run: Run, matrix: Any, step: int) -> None:
    with closing(SummaryWriter(run.path / LOGS_DIRECTORY)) as writer:
        figure = report.confusion_matrix(matrix, run.class_names)
        writer.write_figure("val/confusion_matrix", figure, step)


def _train_in_memory(
    out: Path,
    config: Config,
    dataset: Dataset,
    devices: Devices,
    callbacks: Sequence[keras.callbacks.Callback],
) -> Run:
    """Train on a worker other than the chief, which ends with the same run and writes nothing."""
    log_training_plan(config, dataset, devices)
    trained = train_network(config, dataset, devices, callbacks=callbacks)
    record = _make_record(config, dataset, trained, devices)
    classifier, _ = _build_classifier(trained, dataset)
    flip_count = trained.plan.count_flips(dataset.input_shape)
    return calibrate_and_score(out, record, classifier, dataset, flip_count)[0]


def _scale_to_unit_range(images: np.ndarray, dataset: Dataset) -> np.ndarray:
    low, high = dataset.pixel_range
    return np.clip(2 * (images.astype("float32") - low) / (high - low) - 1, -1, 1)


def _build_classifier(
    trained: TrainedNetwork, dataset: Dataset
) -> tuple[Classifier, Callable[[keras.Model], keras.Model]]:
    """Refit the network's head if the recipe asks for it, and add the uncertainty head.

    Returns:
        The classifier, and the function that gave the network its preprocessing and its final head.
    """
    plan, head_weights, features = trained.plan, None, None
    class_weights = compute_class_weights(dataset, plan.recipe.balance)
    if should_refit_head(trained.network, dataset, plan):
        counts = np.maximum(dataset.count_classes("train"), 1)
        if plan.recipe.balance != "none":
            class_weights = counts.mean() / counts
        head_weights, features = refit_head(trained.network, dataset, plan, class_weights * counts)

    def complete_network(network: keras.Model) -> keras.Model:
        network = replace_head(network, head_weights) if head_weights else network
        return add_preprocessing(network, dataset.format, plan.count_views(dataset.input_shape))

    model = complete_network(trained.network)
    return build_classifier(model, dataset, class_weights, features), complete_network


def _make_record(
    config: Config, dataset: Dataset, trained: TrainedNetwork, devices: Devices
) -> RunRecord:
    return make_record(
        dataset,
        config.reading,
        modality=resolve_modality(config, dataset),
        seed=config.seed,
        plan=asdict(trained.plan),
        device_count=devices.count,
    )
