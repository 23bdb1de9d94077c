"""Train on one device and on several. It runs as a script, before the backend is initialized."""

import sys

import keras
import numpy as np

from keras_fanl import datasets, layers
from keras_fanl.augmentation import Augmentation
from keras_fanl.training import Config, Recipe, optimizer
from keras_fanl.training.distribution import ONE_DEVICE, select_devices
from keras_fanl.training.trainer import train_network
from keras_fanl.training.training_clone import TrainingClone
from tests.helpers import make_split, to_numpy


def draw_dropout_masks(devices):
    with devices.scope():
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)])
        clone = TrainingClone(model, "float32", devices).model
    devices.decorrelate_seeds(clone)
    if not devices.strategy:
        return to_numpy(model(np.ones((2, 64), "float32"), training=True))
    masks = devices.strategy.run(lambda: clone(np.ones((1, 64), "float32"), training=True))
    return np.vstack(to_numpy(devices.strategy.experimental_local_results(masks)))


def build_network():
    """Return FANL-CNN's layer types: both forms of FANL, guidance and a normalized head."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((8, 8, 3))
    early = layers.FANL()(layers.ConvBlock(4, (1, 1), (2, 2))(inputs))
    x = layers.FANL(normalize=True)(layers.ConvBlock(8, (1, 1), (1, 1))(early), guide=early)
    x = keras.layers.BatchNormalization()(keras.layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, keras.layers.Dense(3)(x))


def flatten_weights(network):
    return np.concatenate([weight.ravel() for weight in network.get_weights()])


several_devices = select_devices(sys.argv[1])
results = {"count": several_devices.count, "masks": draw_dropout_masks(several_devices)}
# The last validation batch has one image.
dataset = datasets.from_arrays(make_split(160, 0, (8, 8, 3)), make_split(257, 1, (8, 8, 3)))
optimizer.EPSILON = 1.0  # Adam becomes SGD with momentum, which does not amplify rounding errors.
keras.layers.Dropout.call = lambda self, inputs, training=False: inputs
recipe = Recipe(
    epochs=1,
    batch_size=8,
    learning_rate=0.001,
    muon=False,
    clip_norm=0.5,
    augmentation=Augmentation(),
)
for name, devices in ("one", ONE_DEVICE), ("several", several_devices):
    network = build_network()
    results["initial"] = flatten_weights(network)
    logs = train_network(Config(recipe=recipe), dataset, devices, network=network).logs
    results |= {name: flatten_weights(network), f"{name}_logs": [logs[key] for key in sorted(logs)]}
np.savez("results", **results)
