"""Load a run directory, and predict with it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fanl.augmentation import Augmentation
from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.graph.runner import run_model
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import Pool, Verdict, Views
from keras_fanl.runs.record import RunRecord, read_record
from keras_fanl.uncertainty.baselines import UncertaintyScorer
from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import to_json, write_text
from keras_fanl_runtime.inference import Inputs, predict_inputs
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.run_files import (
    FORMAT_VERSION,
    PRETRAINED_DIRECTORY,
    find_run,
    read_calibrations,
)
from keras_fanl_runtime.run_layout import CALIBRATION_FILE, MODEL_FILE
from keras_fanl_runtime.spec import ClassifierSpec
from keras_fanl_runtime.tasks import Task


@dataclass
class Run:
    """A trained classifier. `keras_fanl.train` and `keras_fanl.load` return one.

    Attributes:
        path: The run directory.
        record: The content of `run.json`: the classes, the input format, the training plan, the
            package versions and the dataset.
        model: The Keras model, from raw pixel values to a dict of outputs.
        calibrations: Every calibration, oldest first. A multi-label run of version 0.1.0 has none.
    """

    path: Path
    record: RunRecord
    model: keras.Model
    calibrations: list[Calibration]

    @property
    def class_names(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.record["class_names"]

    @property
    def task(self) -> Task:
        """The task, which equals its name as a string."""
        return Task(self.record["task"])

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input, (*spatial, channels)."""
        return self.format.shape

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The raw values that the model maps to −1 and 1."""
        return self.format.pixel_range

    @property
    def format(self) -> InputFormat:
        """The shape, units and value range of the model's input."""
        return InputFormat.from_record(self.record)

    @property
    def calibration(self) -> Calibration | None:
        """The calibration in use, which is the latest."""
        return self.calibrations[-1] if self.calibrations else None

    @property
    def spec(self) -> ClassifierSpec:
        """Everything except the model that prediction needs."""
        return ClassifierSpec.from_record(self.record, self.calibration)

    @cached_property
    def network(self) -> keras.Model:
        """The model from raw pixel values to logits, without test-time augmentation.

        It shares its weights with `model`.
        """

        def skip_views(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(operation, Views | Pool):
                return keras.tree.flatten(args)[0]
            return operation(*args, **kwargs)

        heads = list(find_layers(self.model, Verdict).values())
        logits = heads[-1].input[0] if heads else self.model.output["logits"]
        network = keras.Model(self.model.input, logits, name="network")
        return rewrite_graph(network, skip_views) if find_layers(network, Views) else network

    def predict(self, images: Inputs) -> dict[str, np.ndarray]:
        """Classify images, which are decoded and resized as in training.

        Args:
            images: Raw pixel values of shape (N, *spatial, channels) and any spatial size, one
                image, one path, or a sequence of images and paths. A directory or a manifest
                stands for its image files, and adds their paths to the result as `file`.

        Returns:
            The model's calibrated outputs, `refer` and its `reason`, the `label` of the largest
            logit with its `probability`, and `prediction_set` (N, classes). A multi-label task
            has boolean `findings` (N, classes) instead of the set. Its `label` joins them with
            "; ", and its `probability` is that of the least confident binary decision.

        Raises:
            InputError: If a file is unreadable, or an image's rank, channels or value range do
                not match the model's.

        Example:
            ```python
            outputs = keras_fanl.load("pathmnist").predict(images)
            accepted_labels = outputs["label"][~outputs["refer"]]
            ```
        """
        return predict_inputs(images, self.spec, partial(run_model, self.model))

    def make_scorer(self, ensemble: Sequence[Run] = ()) -> UncertaintyScorer:
        """Return the scorer that compares this run's uncertainty with the baseline scores.

        Raises:
            InputError: If a run in `ensemble` has other classes, inputs or another task.
        """
        expected = self.class_names, self.input_shape, str(self.task)
        for member in ensemble:
            if (received := (member.class_names, member.input_shape, str(member.task))) != expected:
                raise InputError(
                    f"Each run in `ensemble` must have the classes, input shape and task "
                    f"{expected}. Received: {member.path} with {received}"
                )
        plan = self.record["plan"]
        augmentation = Augmentation(**plan["augmentation"]) if plan else Augmentation()
        view_count = augmentation.count_views(self.input_shape)
        members = [member.model for member in ensemble]
        return UncertaintyScorer(self.model, self.network, view_count, members)

    def resolve_output_directory(self, out: str | os.PathLike[str] | None) -> Path:
        """Return `out`, or else the run directory, or `runs/NAME-pretrained` if that is bundled."""
        if out is None and self.path.is_relative_to(PRETRAINED_DIRECTORY):
            return Path("runs") / f"{self.path.name}-pretrained"
        return self.path if out is None else Path(out)

    def save_calibrations(self, directory: Path) -> None:
        """Write `calibration.json` to `directory`."""
        calibrations = [calibration.to_dict() for calibration in self.calibrations]
        content = {"format_version": FORMAT_VERSION, "calibrations": calibrations}
        write_text(directory / CALIBRATION_FILE, to_json(content))


RunLike = Run | str | os.PathLike[str]


def load(run: RunLike) -> Run:
    """Open a run directory or a pretrained model, without executing any code from it.

    Args:
        run: A run directory, `"pathmnist"` or `"pneumoniamnist"`. A `Run` is returned as is.

    Returns:
        The run.

    Raises:
        InputError: If the run does not exist, is damaged, or has a later format version.

    Example:
        ```python
        run = keras_fanl.load("pathmnist")
        print(run.class_names)
        ```
    """
    if isinstance(run, Run):
        return run
    path = find_run(run)
    return Run(path, read_record(path), read_model(path / MODEL_FILE), read_calibrations(path))


def read_model(path: Path) -> keras.Model:
    """Load a `.keras` file in safe mode, or raise `InputError`."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras, h5py and zipfile each raise their own exception types.
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"Cannot load {path}: {cause}") from error
