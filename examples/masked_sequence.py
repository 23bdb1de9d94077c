"""
Title: FANL on padded sequences
Description: Classify signals of different lengths, with a mask that hides their padding.
"""

import keras
import numpy as np
from keras import layers

from keras_fanl.layers import FANL

"""
## Generate signals

Each signal has 10 to 40 time steps and 2 channels. Class 1 has twice the amplitude of class 0.
"""

rng = np.random.default_rng(0)
labels = rng.integers(2, size=512)
signals = [(1 + label) * rng.normal(size=(rng.integers(10, 41), 2)) for label in labels]
padded = keras.utils.pad_sequences(signals, maxlen=40, dtype="float32", padding="post")

"""
## Build and train the model

`Masking` marks the time steps that are all zero. FANL excludes them from its descriptors and its
spatial gate, and passes the mask on to the pooling layer.
"""

model = keras.Sequential(
    [
        keras.Input((None, 2)),
        layers.Masking(),
        layers.Dense(16, activation="relu"),
        FANL(normalize=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(padded, labels, validation_split=0.25, epochs=10, verbose=0).history
print(f"Validation accuracy: {history['val_accuracy'][-1]:.1%}")

"""
## Verify that padding does not change a prediction
"""

index = np.argmin([len(signal) for signal in signals])
difference = model(signals[index][None]) - model(padded[index][None])
print(f"Effect of padding: {abs(keras.ops.convert_to_numpy(difference).item()):.6f}")
