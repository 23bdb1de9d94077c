"""The compiled model that `Model.fit` trains: augmentation, network, loss and optimizer."""

from typing import Any

import keras
from keras import ops

from keras_fanl.augmentation import apply_augmentation
from keras_fanl.datasets import Dataset
from keras_fanl.graph.traversal import find_layers
from keras_fanl.training.distribution import ONE_DEVICE, Devices
from keras_fanl.training.layer_rates import compute_rate_multipliers
from keras_fanl.training.optimizer import FusedOptimizer
from keras_fanl.training.recipes import Plan
from keras_fanl.training.residency import choose_steps_per_execution
from keras_fanl.training.sampler import convert_pixels
from keras_fanl.training.schedules import WarmupDecay
from keras_fanl.types import Tensor
from keras_fanl_runtime.tasks import MISSING_LABEL, Task


class AugmentedModel(keras.Model):
    """Applies augmentation and then `network`, so that both compile into one training step.

    Attributes:
        resident_images: The training split on the device, or `None` if batches bring their images.
    """

    def __init__(
        self, network: keras.Model, dataset: Dataset, plan: Plan, devices: Devices, resident: bool
    ) -> None:
        super().__init__(dtype="float32")
        self.network, self.augmentation = network, plan.augmentation
        self.low, self.high = dataset.pixel_range
        replica_count = devices.count if devices.strategy else 1
        self.batch_size, self.image_shape = plan.batch_size // replica_count, dataset.input_shape
        self.resident_images = None
        if resident:
            images = convert_pixels(dataset.split("train").images[:])
            self.resident_images = keras.Variable(images, trainable=False, autocast=False)
        self.built = True

    def call(self, batch: dict[str, Tensor], training: bool | None = None) -> Tensor:
        if "indices" in batch:
            images = ops.take(self.resident_images, batch["indices"], axis=0)
        else:
            images = batch["images"]
        # A static batch size lets TensorFlow constant-fold the shape arithmetic.
        shape = (images.shape[0] or self.batch_size, *self.image_shape)
        images = ops.cast(ops.reshape(images, shape), "float32")
        images = (images - self.low) * (1 / (self.high - self.low))
        images = apply_augmentation(self.augmentation, images, batch)
        return self.network(2 * images - 1, training=training)


def make_loss(task: Task) -> keras.Loss:
    """Return the loss between `task.make_targets(...)` and logits."""
    if task.is_multi_label:
        return _MaskedBinaryCrossentropy()
    return keras.losses.CategoricalCrossentropy(from_logits=True)


def make_accuracy_metric(task: Task) -> keras.Metric:
    """Return the accuracy metric between `task.make_targets(...)` and logits."""
    if task.is_multi_label:
        return _MaskedBinaryAccuracy(name="accuracy")
    return keras.metrics.CategoricalAccuracy("accuracy")


class _MaskedBinaryCrossentropy(keras.Loss):
    """Binary cross-entropy from logits, to which missing labels contribute nothing."""

    def call(self, targets: Tensor, logits: Tensor) -> Tensor:
        losses = ops.binary_crossentropy(ops.relu(targets), logits, from_logits=True)
        return ops.mean(ops.where(ops.equal(targets, MISSING_LABEL), 0.0, losses), axis=-1)


class _MaskedBinaryAccuracy(keras.metrics.Mean):
    """Binary accuracy from logits, over the labels that are not missing."""

    def update_state(self, targets: Tensor, logits: Tensor, sample_weight: Tensor = None) -> None:
        is_correct = ops.cast(ops.equal(logits > 0, targets > 0), "float32")
        is_known = ops.cast(ops.not_equal(targets, MISSING_LABEL), "float32")
        super().update_state(ops.reshape(is_correct, (-1,)), ops.reshape(is_known, (-1,)))


def compile_network(
    network: keras.Model,
    dataset: Dataset,
    plan: Plan,
    devices: Devices = ONE_DEVICE,
    resident: bool = False,
) -> keras.Model:
    """Return an `AugmentedModel` around `network`, compiled with the plan's optimizer and loss.

    A `resident` model holds the training images, takes their indices, and runs many steps in each
    call.
    """
    recipe = plan.recipe
    learning_rate: Any = plan.learning_rate
    if recipe.schedule == "linear":
        learning_rate = WarmupDecay(
            learning_rate, plan.epochs * plan.steps_per_epoch, recipe.warmup
        )
    model = AugmentedModel(network, dataset, plan, devices, resident)
    model.compile(
        FusedOptimizer(
            learning_rate,
            decay=recipe.weight_decay,
            decay_all=recipe.decay_all,
            clip_norm=recipe.clip_norm,
            muon=recipe.muon,
            exclude_from_muon=_find_adamw_variables(network),
            rate_multipliers=compute_rate_multipliers(network, recipe),
        ),
        make_loss(dataset.task),
        metrics=[make_accuracy_metric(dataset.task)],
        jit_compile=False if devices.strategy else "auto",
        steps_per_execution=choose_steps_per_execution(plan.steps_per_epoch) if resident else 1,
    )
    model.optimizer.build(model.trainable_variables)
    return model


def _find_adamw_variables(network: keras.Model) -> list[keras.Variable]:
    """Return the embeddings and depthwise kernels, which are not linear maps between channels."""
    variables = [v for v in network.trainable_variables if not v.name.endswith("kernel")]
    for layer in find_layers(network, keras.Layer, sublayers=True).values():
        has_channel_groups = getattr(layer, "groups", 1) > 1 and hasattr(layer, "kernel")
        if hasattr(layer, "depth_multiplier") or (
            has_channel_groups and layer.kernel.shape[-2] == 1
        ):
            variables += layer.trainable_variables[:1]
    return variables
