"""Keras callbacks."""

from keras_fanl.callbacks.tensorboard import FANLTensorBoard

__all__ = ["FANLTensorBoard"]
