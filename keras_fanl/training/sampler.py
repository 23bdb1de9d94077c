"""Training batches as a deterministic function of the seed and the step."""

from functools import lru_cache
from typing import Any

import keras
import numpy as np

from keras_fanl.augmentation import sample_parameters
from keras_fanl.datasets import Dataset
from keras_fanl.training.class_balance import compute_class_weights
from keras_fanl.training.recipes import Plan

ORDER_STREAM, AUGMENTATION_STREAM = range(2)  # Independent random number streams


class BatchSampler(keras.utils.PyDataset):
    """Yields each step's raw images, augmentation parameters and smoothed targets.

    Every batch is full: an epoch drops the samples that would form a partial last batch.

    Args:
        dataset: The data, whose `train` split is sampled.
        plan: The batch size, the step count, the augmentation and the recipe.
        seed: The seed of the sample order and of the augmentation parameters.
        first_step: The global step of index 0, for resuming.
        shard: `(worker_index, worker_count)`. A worker reads only its slice of each batch.
        indices_only: Whether to yield the samples' `indices` instead of their `images`, for a model
            that holds the images on its device.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        seed: int,
        first_step: int = 0,
        shard: tuple[int, int] = (0, 1),
        indices_only: bool = False,
    ) -> None:
        super().__init__()
        self.dataset, self.plan, self.seed, self.first_step = dataset, plan, seed, first_step
        self.indices_only = indices_only
        worker_index, worker_count = shard
        shard_size = plan.batch_size // worker_count
        self.shard_slice = slice(worker_index * shard_size, (worker_index + 1) * shard_size)
        self.class_weights = compute_class_weights(dataset, plan.recipe.balance)
        self._get_epoch_order = lru_cache(2)(self._shuffle_samples)

    def __len__(self) -> int:
        return self.plan.epochs * self.plan.steps_per_epoch - self.first_step

    def __getitem__(self, index: int) -> tuple:
        plan, step = self.plan, self.first_step + index
        epoch, step_in_epoch = divmod(step, plan.steps_per_epoch)
        indices = self._get_epoch_order(epoch)[step_in_epoch * plan.batch_size :][self.shard_slice]
        train = self.dataset.split("train")
        labels, shape = train.labels[indices], (plan.batch_size, *self.dataset.input_shape)

        rng = np.random.default_rng([self.seed, AUGMENTATION_STREAM, step])
        parameters = sample_parameters(plan.augmentation, shape, rng)
        inputs = {name: values[self.shard_slice] for name, values in parameters.items()}
        if self.indices_only:
            inputs["indices"] = indices.astype("int32")
        else:
            inputs["images"] = convert_pixels(train.images[indices])
        task, class_count = self.dataset.task, len(self.dataset.class_names)
        targets = task.make_targets(labels, class_count, plan.recipe.label_smoothing)
        if plan.recipe.balance == "loss" and not task.is_multi_label:
            return inputs, targets, self.class_weights[labels].astype("float32")
        return inputs, targets

    def to_fit_input(self) -> Any:
        """Return the batches in the form to pass to `Model.fit`.

        On TensorFlow, Keras would enable the tf.data autotuner. On a busy core its thread misses
        the cancellation, and `fit` then blocks for up to a minute before it returns.
        """
        if keras.backend.backend() != "tensorflow":
            return self
        import tensorflow as tf

        signature = keras.tree.map_structure(
            lambda array: tf.TensorSpec(array.shape, array.dtype), self[0]
        )
        options = tf.data.Options()
        options.autotune.enabled = False
        batches = tf.data.Dataset.from_generator(self.__iter__, output_signature=signature)
        return batches.prefetch(2).with_options(options)

    def _shuffle_samples(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, ORDER_STREAM, epoch])
        labels = self.dataset.split("train").labels
        if self.plan.recipe.balance != "sampling" or self.dataset.task.is_multi_label:
            return rng.permutation(len(labels))
        repeat_counts = self.class_weights[labels].astype(int)
        return rng.permutation(np.repeat(np.arange(len(labels)), repeat_counts))


def convert_pixels(images: np.ndarray) -> np.ndarray:
    """Return `images` in a dtype that every backend supports: uint8 as is, or else float32."""
    return images if images.dtype == np.uint8 else images.astype("float32")
