"""Convert images, or a model's outputs, to labels and referrals."""

from collections.abc import Sequence

import numpy as np

from keras_fanl_runtime.arrays import Images
from keras_fanl_runtime.calibration import Calibration, Outputs
from keras_fanl_runtime.flips import ModelFunction, run_with_flips
from keras_fanl_runtime.tasks import Task


def predict_images(
    run_model: ModelFunction,
    images: Images,
    task: Task,
    class_names: Sequence[str],
    calibration: Calibration | None,
) -> dict[str, np.ndarray]:
    """Run a model with the flips of `calibration`, and return the result of `decide_outputs`.

    Args:
        run_model: Maps a batch of any positive size to the model's outputs, as NumPy arrays.
        images: Raw pixel values of shape (N, *spatial, channels).
        task: The model's task.
        class_names: One name for each class.
        calibration: The calibration, or `None` for a model without an uncertainty head.
    """
    outputs = run_with_flips(run_model, images, calibration.flips if calibration else None)
    return decide_outputs(outputs, task, class_names, calibration)


def decide_outputs(
    outputs: Outputs, task: Task, class_names: Sequence[str], calibration: Calibration | None
) -> dict[str, np.ndarray]:
    """Return a model's `outputs` with the decisions of `calibration`, `label` and `probability`."""
    if calibration:
        outputs = calibration.compute_decisions(outputs, class_names)
    logits, probabilities = outputs["logits"], outputs["probabilities"]
    labels = task.decode_outputs(logits, probabilities, class_names, outputs.get("findings"))
    return {**outputs, **labels}
