"""Aggregate the predictions for images to one prediction for each patient or slide."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from keras_fanl_runtime.calibration import Calibration, Outputs
from keras_fanl_runtime.decisions import decide_outputs
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.flips import divide_support
from keras_fanl_runtime.tasks import Task


def aggregate_groups(
    outputs: Outputs,
    groups: Sequence[Hashable] | np.ndarray,
    task: Task,
    class_names: Sequence[str],
    calibration: Calibration | None,
) -> dict[str, np.ndarray]:
    """Compute one label, uncertainty and referral for each group of images.

    A group's probabilities and support are the means over its images, and its label has the
    highest mean probability. The support for other labels is its non-membership, so disagreement
    raises the uncertainty. Its hesitation is the median, because one atypical image would dominate
    a mean. The referral rule is that of an image, so a group of one image has that image's
    outputs. In a multi-label task, each finding has its maximum over the images.

    Args:
        outputs: The result of `Run.predict` or `Predictor.predict` for N images.
        groups: Each image's group identifier, of shape (N,).
        task: The model's task.
        class_names: One name for each class.
        calibration: The calibration that produced `outputs`.

    Returns:
        The entries of `outputs` for G groups in order of first occurrence, and three arrays of
        shape (G,): `group` is the identifier, `image_count` the size, and `first_index` the index
        of the first image.

    Raises:
        InputError: If `groups` does not have N entries.
    """
    if len(groups) != len(outputs["logits"]):
        raise InputError(
            f"`groups` must have one entry for each of {len(outputs['logits'])} images. "
            f"Received: {len(groups)} entries"
        )
    numbers: dict[Hashable, int] = {}
    indices = np.array([numbers.setdefault(group, len(numbers)) for group in groups], int)
    order, sizes = np.argsort(indices, kind="stable"), np.bincount(indices)
    starts = np.cumsum(sizes) - sizes

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return (np.add.reduceat(values[order], starts, dtype=float).T / sizes).T.astype("float32")

    pooled = {name: compute_mean(outputs[name]) for name in ("logits", "probabilities")}
    if "hesitation" in outputs:
        members = np.split(outputs["hesitation"][order], starts[1:])
        pooled["hesitation"] = np.array(list(map(np.median, members)), "float32")
    if task.is_multi_label:
        for name in "logits", "probabilities":
            pooled[name] = np.maximum.reduceat(outputs[name][order], starts)
    else:
        # The largest logit is the label. A unanimous group keeps its images' label even if π has
        # flattened their probabilities.
        labels = outputs["logits"].argmax(axis=1)
        has_vote = compute_mean(labels[:, None] == np.arange(len(class_names))) > 0
        is_mixed = has_vote.sum(axis=1, keepdims=True) > 1
        log_probabilities = np.log(np.maximum(pooled["probabilities"], 1e-30))
        pooled["logits"] = np.where(is_mixed, log_probabilities, pooled["logits"])
        if "support" in outputs:
            support = np.maximum(compute_mean(outputs["support"]), 1e-30)
            support /= support.sum(axis=1, keepdims=True)
            pooled |= divide_support(pooled["logits"], support, pooled["hesitation"])
    # The probabilities in `outputs` are temperature-scaled already.
    calibration = calibration and replace(calibration, temperature=1.0)
    return {
        **decide_outputs(pooled, task, class_names, calibration),
        "group": np.fromiter(numbers, object, len(numbers)),
        "image_count": sizes,
        "first_index": order[starts],
    }
