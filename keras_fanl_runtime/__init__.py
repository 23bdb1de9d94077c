"""Decode files, run a model through ONNX Runtime and make decisions, without importing Keras."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keras_fanl_runtime.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> type[Predictor]:
    """Import `Predictor` on first use, because the layers and `--help` need none of its imports."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_fanl_runtime.predictor import Predictor

    return Predictor
