"""Train a model with FANL under `MirroredStrategy`, on two logical CPU devices."""

import keras
import tensorflow as tf
from keras import layers

import keras_fanl
from keras_fanl.layers import FANL

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])  # The default is all GPUs.

with strategy.scope():
    stem = [
        keras.Input((8, 8, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 3, activation="relu"),
    ]
    model = keras.Sequential([*stem, FANL(), layers.Flatten(), layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

train = tuple(keras_fanl.datasets.load("digits").split("train"))
batches = tf.data.Dataset.from_tensor_slices(train).batch(32, drop_remainder=True)
history = model.fit(batches, epochs=5, shuffle=False, verbose=0).history
print(f"Accuracy: {history['accuracy'][-1]:.1%}")
