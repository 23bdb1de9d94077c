"""Write TensorBoard event files on every backend."""

import io
import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SummaryWriter:
    """Writes summaries to a new TensorBoard event file.

    Args:
        directory: The directory of the event file. It is created if necessary.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._writer = EventFileWriter(os.fspath(directory), flush_secs=10)

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        """Write one scalar summary for each tag in `values`."""
        summaries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write_event(summaries, step)

    def write_figure(self, tag: str, figure: Figure, step: int) -> None:
        """Write a Matplotlib figure as an image summary."""
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
        self._write_png(tag, png.getvalue(), step)

    def write_image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        """Write uint8 `pixels`, of shape (H, W) or (H, W, 3), as an image summary."""
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, format="png")
        self._write_png(tag, png.getvalue(), step)

    def write_hyperparameters(self, values: Mapping[str, Any], trial_id: str) -> None:
        """Write the hyperparameters of one trial for the HParams dashboard."""
        self._write_event(hparams_pb(values, trial_id).value, 0)

    def flush(self) -> None:
        """Block until every summary is in the event file."""
        self._writer.flush()

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()

    def _write_png(self, tag: str, png: bytes, step: int) -> None:
        image = Summary.Image(encoded_image_string=png)
        self._write_event([Summary.Value(tag=tag, image=image)], step)

    def _write_event(self, values: Iterable[Any], step: int) -> None:
        summary = Summary(value=values)
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
