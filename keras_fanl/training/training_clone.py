"""The clone of a network that the optimizer updates."""

import keras
import numpy as np

from keras_fanl.graph.cloning import assign_weights, clone_layer, clone_with_weights
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import ConvBlock
from keras_fanl.layers._sublayers import MOMENTUM, draw_dropout_seed
from keras_fanl.layers.registry import ATTENTION_LAYERS
from keras_fanl.training.distribution import Devices

MIXED_PRECISION_LAYERS = (
    ConvBlock,
    keras.layers.Conv2D,
    keras.layers.DepthwiseConv2D,
    *(spec.layer_class for spec in ATTENTION_LAYERS.values()),
)


class TrainingClone:
    """A clone of `network` with the training precision, placed on the training devices.

    Training a clone keeps the dtype policy and synchronized batch normalization out of the saved
    model. Create it inside `devices.scope()`.

    Attributes:
        model: The clone.
    """

    def __init__(self, network: keras.Model, precision: str, devices: Devices) -> None:
        def clone_for_training(layer: keras.Layer) -> keras.Layer:
            if isinstance(layer, MIXED_PRECISION_LAYERS) and layer.trainable:
                return clone_layer(layer, dtype=precision)
            if isinstance(layer, keras.layers.Dropout):
                return clone_layer(layer, seed=draw_dropout_seed())
            return clone_layer(layer)

        self._network, self._initial_weights = network, network.get_weights()
        self.model = clone_with_weights(network, clone_for_training)
        norms = find_layers(self.model, keras.layers.BatchNormalization, sublayers=True)
        for norm in norms.values():
            norm.synchronized, norm.momentum = devices.strategy is not None, MOMENTUM
        self._moving_statistic_ids = {
            id(variable)
            for layer in (norms | find_layers(self.model, ConvBlock)).values()
            if layer.trainable
            for variable in (layer.moving_mean, layer.moving_variance)
        }

    def mirror_network(self) -> keras.Model:
        """Return the clone with the network's weights, and with its own derived state unchanged.

        Comparing it with the saved model reveals state that copying the weights does not carry.
        """
        self.model.set_weights(self._network.get_weights())
        return self.model

    def update_network(self, step_count: int) -> bool:
        """Copy the clone's weights to the network, and return whether they were all finite.

        The moving statistics are bias-corrected for `step_count` updates. Their initial values
        would otherwise dominate a run of a few dozen steps. Non-finite weights are not copied.
        """
        weights, initial_fraction = self.model.get_weights(), MOMENTUM**step_count
        if not all(np.isfinite(weight).all() for weight in weights):
            return False
        for index, variable in enumerate(self.model.weights):
            if id(variable) in self._moving_statistic_ids:
                initial_part = initial_fraction * self._initial_weights[index]
                weights[index] = (weights[index] - initial_part) / (1 - initial_fraction)
                if variable.name == "moving_variance":
                    weights[index] = np.maximum(weights[index], 0)
        assign_weights(self._network, weights)
        return True
