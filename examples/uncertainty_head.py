"""Use FANL in a Functional model, and add an uncertainty head to it."""

import keras
from keras import layers

import keras_fanl
from keras_fanl.layers import FANL

train, val, test = keras_fanl.datasets.load("digits").splits.values()

inputs = keras.Input((8, 8, 1))
x = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.Rescaling(1 / 255)(inputs))
early = FANL()(x)
x = layers.Conv2D(32, 3, strides=2, activation="relu")(early)
x = FANL(reduction_ratio=8)(x, guide=early)
model = keras.Model(inputs, layers.Dense(10)(layers.Flatten()(x)))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(*train, epochs=10, verbose=0)

outputs = keras_fanl.fit_verdict(model, train, val).predict(test.images, verbose=0)
is_correct = outputs["logits"].argmax(axis=1) == test.labels
retained = outputs["uncertainty"].argsort()[: len(is_correct) // 2]
print(f"Accuracy: {is_correct.mean():.1%}; at 50% coverage: {is_correct[retained].mean():.1%}")
