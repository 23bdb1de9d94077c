"""Learning rate schedules."""

import math
from collections.abc import Sequence

import keras
from keras import ops

from keras_fanl.types import Tensor

PLATEAU_EPOCHS, PLATEAU_THRESHOLD, PLATEAU_FACTOR = 5, 1e-4, 0.5


class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up followed by a linear decay to zero.

    Args:
        peak_rate: The learning rate at the end of the warm-up.
        step_count: The total number of steps.
        warmup_fraction: The fraction of the steps that warm up.
    """

    def __init__(self, peak_rate: float, step_count: int, warmup_fraction: float) -> None:
        self.peak_rate, self.step_count = peak_rate, step_count
        self.warmup_steps = max(round(step_count * warmup_fraction), 1)

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        decay = (self.step_count - step) / max(self.step_count - self.warmup_steps, 1)
        return self.peak_rate * ops.minimum((step + 1) / self.warmup_steps, decay)


def compute_plateau_factor(val_losses: Sequence[float]) -> float:
    """Return the learning rate multiplier of PyTorch's `ReduceLROnPlateau` after `val_losses`."""
    factor, best_loss, stalled_epochs = 1.0, math.inf, 0
    for loss in val_losses:
        stalled_epochs += 1
        if loss < best_loss * (1 - PLATEAU_THRESHOLD):
            best_loss, stalled_epochs = loss, 0
        elif stalled_epochs > PLATEAU_EPOCHS:
            factor, stalled_epochs = factor * PLATEAU_FACTOR, 0
    return factor
