"""Fuzzy attention for Keras 3, and image classifiers that refer uncertain cases for review.

Importing the package registers its layers with `keras.saving`. The other public names are
declared in `__init__.pyi` and imported on first use.
"""

import lazy_loader

import keras_fanl._environment  # Must precede the import of Keras.
import keras_fanl.layers
import keras_fanl.models.attention_backbone  # noqa: F401 (both register their classes)
from keras_fanl_runtime.errors import InputError

__version__ = "0.2.0"
__getattr__, __dir__, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["InputError", *_lazy_names]
