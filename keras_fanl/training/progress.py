"""The progress bar of `train`."""

from typing import Any

import keras
from tqdm import tqdm


class ProgressBar(keras.callbacks.Callback):
    """Shows one progress bar for all epochs, with the remaining time."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.first_step = epoch * self.params["steps"]
        if hasattr(self, "bar"):
            return
        self.bar = tqdm(
            initial=self.first_step,
            total=self.params["epochs"] * self.params["steps"],
            bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
            smoothing=0.02,
            mininterval=1,
        )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.bar.update(self.first_step + batch + 1 - self.bar.n)  # A call may run several steps.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.bar.set_postfix_str(
            f"epoch {epoch + 1}/{self.params['epochs']}, loss {logs['loss']:.3f}, "
            f"val accuracy {logs['val_accuracy']:.1%}",
            refresh=False,
        )

    def on_train_end(self, logs: Any = None) -> None:
        self.bar.close()
