"""Train a U-Net whose skip connection is guided by the decoder."""

import keras
import numpy as np
from keras import layers

from keras_fanl.layers import FANL

inputs = keras.Input((None, None, 1))
skip = layers.Conv2D(8, 3, padding="same", activation="relu")(inputs)
deep = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.MaxPool2D()(skip))
skip = FANL()(skip, guide=deep)  # FANL resizes the guide to the input's size.
merged = layers.Concatenate()([layers.UpSampling2D()(deep), skip])
model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(merged))

rng = np.random.default_rng(0)
masks = np.kron(rng.random((256, 4, 4, 1)) > 0.7, np.ones((1, 4, 4, 1)))
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["binary_accuracy"])
history = model.fit(masks + rng.normal(0, 0.5, masks.shape), masks, epochs=4, verbose=0).history
print(f"Pixel accuracy: {history['binary_accuracy'][-1]:.1%}")
