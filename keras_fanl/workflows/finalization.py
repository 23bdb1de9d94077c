"""The steps after training: fit the uncertainty head, save, calibrate and score.

Each image passes through the network once, apart from flips.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import jit_if_jax
from keras_fanl.datasets import Dataset
from keras_fanl.graph.runner import get_inference_batch_size
from keras_fanl.graph.traversal import find_layers
from keras_fanl.metrics.classification import compute_metrics
from keras_fanl.runs.record import RunRecord
from keras_fanl.runs.run import Run, read_model
from keras_fanl.runs.sample_index import HashedSamples, SampleIndex, Usage
from keras_fanl.uncertainty.head import Classifier, attach_head
from keras_fanl.uncertainty.probing import Features, build_extractor
from keras_fanl_runtime.calibration import fit_default_calibration
from keras_fanl_runtime.filesystem import to_json, write_atomically, write_text
from keras_fanl_runtime.flips import Flips, run_with_flips
from keras_fanl_runtime.hesitation import OOD_HESITATION
from keras_fanl_runtime.run_layout import METRICS_FILE, MODEL_FILE

VERIFICATION_IMAGES = 4
# Relative to the largest logit. The first allows for TF32 products on a GPU.
FLOAT32_TOLERANCE, MIXED_PRECISION_TOLERANCE = 0.01, 0.15


def build_classifier(
    model: keras.Model,
    dataset: Dataset,
    class_weights: np.ndarray | None = None,
    train_features: Features | None = None,
) -> Classifier:
    """Fit the uncertainty head, and return the classifier that a run saves.

    Args:
        model: A Functional model from raw pixel values to logits.
        dataset: The data.
        class_weights: The weight that each class had in training, (classes,), if they differed.
        train_features: The result of `extract_features` for the training split, if the caller has
            it. Its logits are not used.
    """
    extractor = build_extractor(model, dataset.pixel_range)
    train = train_features or dataset.split("train")
    return attach_head(extractor, train, dataset.split("val"), class_weights)


def save_model(model: keras.Model, directory: Path) -> None:
    """Write `model.keras` to `directory`."""
    with write_atomically(directory / MODEL_FILE) as temporary:
        model.save(temporary)


def save_and_verify(
    classifier: Classifier, trained_model: keras.Model | None, dataset: Dataset, directory: Path
) -> Classifier:
    """Save `classifier`, and return it with the model that loading the file gives.

    Args:
        classifier: The result of `build_classifier`.
        trained_model: The layers that were trained, from raw pixel values to logits, or `None` if
            they are those of `classifier`.
        dataset: The data, whose first validation samples are compared.
        directory: The directory for `model.keras`.

    Raises:
        RuntimeError: If the logits of the loaded model differ from those of the trained model.
    """
    save_model(classifier.model, directory)
    loaded = read_model(directory / MODEL_FILE)
    batch_size = min(VERIFICATION_IMAGES, get_inference_batch_size(dataset.input_shape))
    images = np.asarray(dataset.split("val").images[:batch_size], "float32")
    expected = classifier.val_outputs["logits"][:batch_size]
    if trained_model is not None:
        expected = _call_once(trained_model, images)
    difference = np.abs(_call_once(loaded, images)["logits"] - expected).max()
    layers = find_layers(trained_model or classifier.model, keras.Layer).values()
    is_float32 = all(layer.compute_dtype == "float32" for layer in layers)
    tolerance = FLOAT32_TOLERANCE if is_float32 else MIXED_PRECISION_TOLERANCE
    if not difference <= tolerance * max(np.abs(expected).max(), 1):
        raise RuntimeError(
            f"The saved model differs from the trained model: their logits differ by up to "
            f"{difference:.3g} on {len(images)} validation images. The run was not completed."
        )
    return replace(classifier, model=loaded)


def calibrate_and_score(
    directory: Path,
    record: RunRecord,
    classifier: Classifier,
    dataset: Dataset,
    view_count: int = 1,
) -> tuple[Run, dict[str, Any]]:
    """Return the run with its first calibration, and the metrics of each held-out split.

    Args:
        directory: The run directory.
        record: The run's record.
        classifier: The result of `build_classifier` or `save_and_verify` for `dataset`.
        dataset: The data.
        view_count: The number of orientations that the modality allows. Uncertain images are
            averaged over some of them, unless the task is multi-label.
    """
    flips = None
    if view_count > 1 and not dataset.task.is_multi_label:
        flips = Flips.fit(classifier.val_outputs["uncertainty"], view_count)
    outputs = {
        name: run_with_flips(
            classifier.compute_outputs,
            split.images,
            flips,
            classifier.val_outputs if name == "val" else None,
        )
        for name, split in dataset.splits.items()
        if name != "train"
    }
    calibration = fit_default_calibration(
        outputs["val"],
        dataset.split("val").labels,
        dataset.class_names,
        source=f"{dataset.name} val",
        groups=dataset.get_group_ids("val") if dataset.has_patients else None,
        max_hesitation=OOD_HESITATION,
        flips=flips,
    )
    metrics = {}
    for name, raw_outputs in outputs.items():
        adjusted = calibration.adjust_outputs(raw_outputs)
        metrics[name] = compute_metrics(
            dataset.split(name).labels,
            adjusted["probabilities"],
            dataset.class_names,
            dataset.task,
            adjusted["logits"],
            adjusted.get("findings"),
        )
    return Run(directory, record, classifier.model, [calibration]), metrics


def save_results(
    run: Run,
    metrics: dict[str, Any],
    dataset: Dataset,
    ancestor_usages: Iterable[tuple[Usage, HashedSamples]] = (),
) -> None:
    """Write the run's calibrations, metrics and sample index."""
    run.save_calibrations(run.path)
    write_text(run.path / METRICS_FILE, to_json(metrics))
    SampleIndex.from_dataset(dataset, ancestor_usages).save(run.path)


def _call_once(model: keras.Model, images: np.ndarray) -> Any:
    """Return float32 NumPy outputs, without the tracing that only repeated calls would repay."""
    outputs = jit_if_jax(lambda batch: model(batch, training=False))(images)
    return keras.tree.map_structure(lambda x: ops.convert_to_numpy(ops.cast(x, "float32")), outputs)
