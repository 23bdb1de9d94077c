"""Apply FANL to 1D signals and to 3D volumes."""

import keras
import numpy as np
from keras import layers

from keras_fanl.layers import FANL

rng = np.random.default_rng(0)
for shape, conv_class in ((128, 1), layers.Conv1D), ((8, 8, 8, 1), layers.Conv3D):
    labels = rng.integers(2, size=256)
    x = (rng.normal(size=(256, *shape)).T * (1 + labels)).T  # Class 1 has twice the amplitude.
    model_layers = [
        conv_class(8, 3, activation="relu"),
        FANL(),
        layers.Flatten(),
        layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential([keras.Input(shape), *model_layers])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    print(shape, f"{model.fit(x, labels, epochs=6, verbose=0).history['accuracy'][-1]:.1%}")
