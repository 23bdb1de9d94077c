"""Collect the intermediate tensors of FANL layers during a forward pass of any model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from keras_fanl.types import Tensor

type Recording = list[tuple[keras.Layer, dict[str, Tensor]]]


class _State(threading.local):
    recording: Recording | None = None


_STATE = _State()


@contextmanager
def record_details() -> Iterator[Recording]:
    """Yield a list that receives `(layer, details)` for each gated layer that this thread calls.

    The model is neither modified nor cloned, so subclassed models and custom layers work too.
    """
    previous, _STATE.recording = _STATE.recording, []
    try:
        yield _STATE.recording
    finally:
        _STATE.recording = previous


def get_active_recording() -> Recording | None:
    """Return the list of the innermost `record_details` block, or `None` outside one."""
    return _STATE.recording
