"""Decide whether to keep the training split on the device and run many steps in each call."""

import math

import keras

from keras_fanl.datasets import Dataset
from keras_fanl.training.distribution import Devices
from keras_fanl.training.sampler import convert_pixels

MAX_RESIDENT_BYTES = 2**30
STEPS_PER_EXECUTION = 32


def should_keep_on_device(dataset: Dataset, devices: Devices) -> bool:
    """Return whether the split is small, and a step is faster than the host could supply it."""
    images = dataset.split("train").images
    byte_count = len(images) * convert_pixels(images[:1]).nbytes
    is_fast = keras.backend.backend() == "jax" and devices.count == 1 and bool(devices.gpu_names)
    return is_fast and byte_count <= MAX_RESIDENT_BYTES


def choose_steps_per_execution(steps_per_epoch: int) -> int:
    """Return the divisor of `steps_per_epoch` whose ratio to `STEPS_PER_EXECUTION` is nearest 1.

    With any other number of steps, Keras would run past the end of the epoch.
    """
    divisors = (count for count in range(1, steps_per_epoch + 1) if steps_per_epoch % count == 0)
    return min(divisors, key=lambda count: abs(math.log(count / STEPS_PER_EXECUTION)))
