"""Train and score one variant with one seed, without an uncertainty head or a calibration."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fanl.benchmarking.records import Row
from keras_fanl.datasets import Dataset
from keras_fanl.explainability import make_layer_summarizer
from keras_fanl.graph.runner import run_model
from keras_fanl.metrics.classification import (
    compute_metrics,
    compute_probability_metrics,
    flatten_multi_label,
)
from keras_fanl.metrics.selective import compute_error_auroc
from keras_fanl.models.preprocessing import add_preprocessing, add_probabilities
from keras_fanl.training import Config
from keras_fanl.training.distribution import ONE_DEVICE, Devices
from keras_fanl.training.trainer import train_network
from keras_fanl_runtime.tasks import Task

# Column prefix in `runs.csv`: key in the result of `compute_metrics`
PER_CLASS_METRICS = {"precision": "precision", "recall": "sensitivity", "f1": "f1"}


class Trial(NamedTuple):
    """The result of one run.

    Attributes:
        row: The run's scores and training settings, by column of `runs.csv`.
        probabilities: The predictions on the scored split, of shape (N, classes).
        network: The trained model from images in [−1, 1] to logits.
        model: `network` with preprocessing and probabilities.
    """

    row: Row
    probabilities: np.ndarray
    network: keras.Model
    model: keras.Model


def run_trial(
    config: Config,
    dataset: Dataset,
    split: str,
    devices: Devices = ONE_DEVICE,
    checkpoint_path: Path | None = None,
) -> Trial:
    """Train the network of `config`, and score the last epoch's weights on `split`."""
    start_time = time.monotonic()
    trained = train_network(config, dataset, devices, checkpoint_path=checkpoint_path)
    network, plan = trained.network, trained.plan
    model = add_preprocessing(network, dataset.format, plan.count_views(dataset.input_shape))
    model = add_probabilities(model, dataset.task)

    images, labels = dataset.split(split)
    probabilities = run_model(model, images)["probabilities"]
    scores = compute_metrics(labels, probabilities, dataset.class_names, dataset.task)
    flat_labels, flat_probabilities = flatten_multi_label(labels, probabilities)
    is_error = flat_probabilities.argmax(axis=1) != flat_labels
    val_images, val_labels = dataset.split("val")
    val_probabilities = run_model(model, val_images)["probabilities"]
    row = {
        "split": split,
        **{key: scores[key] for key in ("accuracy", "auc", "macro_f1", "ece")},
        "error_auroc": compute_error_auroc(-flat_probabilities.max(axis=1), is_error),
        "hesitation_auroc": (
            np.nan
            if Task(dataset.task).is_multi_label
            else _compute_hesitation_auroc(model, images, is_error)
        ),
        "val_accuracy": compute_probability_metrics(val_labels, val_probabilities)["accuracy"],
        "epochs": plan.epochs,
        "batch_size": plan.batch_size,
        "learning_rate": plan.learning_rate,
        "backend": keras.backend.backend(),
        "seconds": round(time.monotonic() - start_time, 1),
    }
    for prefix, key in PER_CLASS_METRICS.items():
        row |= {f"{prefix}: {name}": values[key] for name, values in scores["per_class"].items()}
    return Trial(row, probabilities, network, model)


def _compute_hesitation_auroc(model: keras.Model, images: Any, is_error: np.ndarray) -> float:
    """Return the error AUROC of the paper's π, averaged over the FANL layers, or NaN if none."""
    hesitations = [summary["pi"] for summary in make_layer_summarizer(model)(images).values()]
    return compute_error_auroc(np.mean(hesitations, axis=0), is_error) if hesitations else np.nan
