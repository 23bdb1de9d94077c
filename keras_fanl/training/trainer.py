"""Fit a network's weights."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import skip_graph_optimization
from keras_fanl.datasets import Dataset
from keras_fanl.graph.cloning import assign_weights
from keras_fanl.graph.runner import run_model
from keras_fanl.models.preprocessing import add_preprocessing
from keras_fanl.training.checkpoint import restore_checkpoint, save_checkpoint
from keras_fanl.training.config import Config
from keras_fanl.training.distribution import ONE_DEVICE, Devices
from keras_fanl.training.model_factory import build_network, plan_training
from keras_fanl.training.objective import compile_network, make_loss
from keras_fanl.training.recipes import Plan
from keras_fanl.training.residency import should_keep_on_device
from keras_fanl.training.sampler import BatchSampler
from keras_fanl.training.schedules import compute_plateau_factor
from keras_fanl.training.training_clone import TrainingClone
from keras_fanl_runtime.tasks import MISSING_LABEL

type Logs = dict[str, float]

# The input values, over all steps, from which optimizing the graph saves more time than it takes.
MIN_OPTIMIZED_VALUES = 2 * 10**8


class TrainedNetwork(NamedTuple):
    """The result of `train_network`.

    Attributes:
        network: The float32 model from images in [−1, 1] to logits.
        plan: The plan that was followed.
        logs: The last epoch's logs. They are empty if the checkpoint held every epoch.
        clone: The clone that the optimizer updated.
    """

    network: keras.Model
    plan: Plan
    logs: Logs
    clone: TrainingClone


def train_network(
    config: Config,
    dataset: Dataset,
    devices: Devices = ONE_DEVICE,
    *,
    network: keras.Model | None = None,
    checkpoint_path: Path | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> TrainedNetwork:
    """Build the network that `config` describes, plan its training, and fit it.

    Args:
        config: The model, the recipe, the seed and the precision.
        dataset: The data, with `train` and `val` splits.
        devices: The devices to train on. Validation uses one device.
        network: A network to train in place instead of building one.
        checkpoint_path: The file written after each epoch. Training resumes from it if it exists.
        callbacks: Keras callbacks. Their `model` is the network, which holds the current weights
            at each epoch's end. The logs include `val_loss`, `val_accuracy` and `learning_rate`.
            With JAX on a GPU, their batch hooks run once for each group of about 32 steps.

    Raises:
        FloatingPointError: If the loss or a weight becomes non-finite. The network then keeps the
            weights of the previous epoch.
    """
    plan = plan_training(config, dataset, devices.count)
    if network is None:
        network = build_network(config, dataset)
    trainer = _Trainer(
        network, dataset, plan, config.precision, devices, checkpoint_path, callbacks
    )
    trainer.fit_remaining_epochs(config.seed)
    return TrainedNetwork(network, plan, trainer.logs, trainer.clone)


class _Trainer(keras.callbacks.CallbackList):
    """Fits a clone of the network, and presents the network itself to the callbacks."""

    def __init__(
        self,
        network: keras.Model,
        dataset: Dataset,
        plan: Plan,
        precision: str,
        devices: Devices,
        checkpoint_path: Path | None,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        self.network, self.dataset, self.plan = network, dataset, plan
        self.devices, self.checkpoint_path = devices, checkpoint_path
        self.validation_model = add_preprocessing(network, dataset.format)
        self.is_resident = should_keep_on_device(dataset, devices)
        with devices.scope():
            self.clone = TrainingClone(network, precision, devices)
            self.compiled_model = compile_network(
                self.clone.model, dataset, plan, devices, resident=self.is_resident
            )
        self.optimizer = self.compiled_model.optimizer
        self.state_variables = [*self.clone.model.variables, *self.optimizer.variables]
        self.val_losses = restore_checkpoint(
            checkpoint_path, self.state_variables, plan.epochs, devices
        )
        self.logs: Logs = {}
        parameters = {"epochs": plan.epochs, "steps": plan.steps_per_epoch, "verbose": 0}
        super().__init__(list(callbacks), model=network, **parameters)

    def fit_remaining_epochs(self, seed: int) -> None:
        plan, devices, initial_epoch = self.plan, self.devices, len(self.val_losses)
        first_step = initial_epoch * plan.steps_per_epoch
        devices.decorrelate_seeds(self.clone.model)
        if initial_epoch:
            self.clone.update_network(first_step)
        if initial_epoch == plan.epochs:
            return
        shard = devices.worker_index, devices.worker_count
        batches = BatchSampler(self.dataset, plan, seed, first_step, shard, self.is_resident)
        sample_count = plan.epochs * plan.steps_per_epoch * plan.batch_size
        is_short = sample_count * math.prod(self.dataset.input_shape) < MIN_OPTIMIZED_VALUES
        self.compiled_model.history = None  # `fit` returns this attribute.
        self.network.optimizer, self.network.stop_training = self.optimizer, False
        try:
            # A TensorFlow model re-enters its own strategy, whose scope would cover validation too.
            scope = devices.scope() if devices.distribution else nullcontext()
            with scope, skip_graph_optimization() if is_short else nullcontext():
                self.compiled_model.fit(
                    batches.to_fit_input(),
                    epochs=plan.epochs,
                    initial_epoch=initial_epoch,
                    steps_per_epoch=plan.steps_per_epoch,
                    callbacks=self,
                    shuffle=False,
                    verbose=0,
                )
        finally:
            del self.network.optimizer

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        previous_weights = self.network.get_weights()
        with self.devices.suspend_distribution():
            is_finite = self.clone.update_network((epoch + 1) * self.plan.steps_per_epoch)
            logs |= self._compute_validation_logs()
            if not (is_finite and math.isfinite(logs["loss"] + logs["val_loss"])):
                assign_weights(self.network, previous_weights)
                raise FloatingPointError(
                    f"Non-finite loss in epoch {epoch + 1}. Lower `learning_rate`. "
                    f"Received: learning_rate={self.plan.recipe.learning_rate}."
                )
            logs["learning_rate"] = self.optimizer.learning_rate
            logs |= {name: float(ops.convert_to_numpy(value)) for name, value in logs.items()}
            super().on_epoch_end(epoch, logs)
        self.logs = dict(logs)
        self.compiled_model.stop_training = self.network.stop_training
        self.val_losses.append(logs["val_loss"])
        if self.plan.recipe.schedule == "plateau":
            factor = compute_plateau_factor(self.val_losses)
            self.optimizer.learning_rate = self.plan.learning_rate * factor
        if self.checkpoint_path is not None:
            save_checkpoint(self.checkpoint_path, self.state_variables, self.val_losses)

    def _compute_validation_logs(self) -> Logs:
        task, (images, labels) = self.dataset.task, self.dataset.split("val")
        logits = run_model(self.validation_model, images)
        targets = task.make_targets(labels, logits.shape[1], self.plan.recipe.label_smoothing)
        return {
            "val_loss": float(ops.convert_to_numpy(make_loss(task)(targets, logits))),
            "val_accuracy": float(
                np.mean((task.predict_labels(logits) == labels)[labels != MISSING_LABEL])
            ),
        }
