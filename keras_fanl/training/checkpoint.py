"""Save and restore the training state at an epoch boundary."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_fanl.training.distribution import Devices
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import read_npz, write_atomically


def save_checkpoint(
    path: Path, variables: Sequence[keras.Variable], val_losses: Sequence[float]
) -> None:
    """Write `variables` and each completed epoch's validation loss, which the schedule reads."""
    values = [variable.numpy() for variable in variables]
    with write_atomically(path) as temporary:
        np.savez(temporary, *values, val_losses=np.array(val_losses, "float32"))


def restore_checkpoint(
    path: Path | None, variables: Sequence[keras.Variable], epoch_count: int, devices: Devices
) -> list[float]:
    """Assign `variables` on every worker from the chief's checkpoint, if it exists.

    Returns:
        The validation loss of each completed epoch. It is empty without a checkpoint.

    Raises:
        InputError: If the checkpoint has other shapes, or more than `epoch_count` epochs.
    """
    values = [variable.numpy() for variable in variables]
    val_losses = np.full(epoch_count, np.nan, "float32")  # A broadcast needs a fixed shape.
    if path is not None and path.exists():
        arrays = read_npz(path)
        saved_losses = arrays.pop("val_losses", val_losses)
        shapes_match = [a.shape for a in arrays.values()] == [v.shape for v in values]
        if not shapes_match or len(saved_losses) > epoch_count:
            raise InputError(
                f"{path} is a checkpoint of another model. Expected {len(values)} variables of "
                f"this model's shapes and at most {epoch_count} epochs. "
                f"Received: {len(arrays)} variables and {len(saved_losses)} epochs"
            )
        values = list(arrays.values())
        val_losses[: len(saved_losses)] = saved_losses
    values, val_losses = devices.broadcast_from_chief((values, val_losses))
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return val_losses[~np.isnan(val_losses)].tolist()
