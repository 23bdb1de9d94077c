"""The learning rate of each variable, relative to the recipe's."""

import keras
import numpy as np

from keras_fanl.graph.hub_encoders import contains_self_attention
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import Blend
from keras_fanl.layers._base import Attention
from keras_fanl.training.recipes import Recipe

# A transformer's first and last trainable variable. It loses its pretraining at a CNN's rates.
TRANSFORMER_RATE_RANGE = (0.04, 0.1)


def compute_rate_multipliers(network: keras.Model, recipe: Recipe) -> list[float]:
    """Return the learning rate multiplier of each of `network.trainable_variables`.

    It is 1 for the attention layers and the output layer, and `recipe.backbone_rate` for the other
    variables. In a transformer it is lower, and increases geometrically with depth.
    """
    variables = network.trainable_variables
    if recipe.backbone_rate == 1:
        return [1.0] * len(variables)
    layers = find_layers(network, keras.Layer, sublayers=True).values()
    new_layers = [x for x in layers if isinstance(x, Attention | Blend) or x.name == "logits"]
    new_ids = {id(variable) for layer in new_layers for variable in layer.trainable_variables}
    is_pretrained = np.array([id(variable) not in new_ids for variable in variables])
    first, last = TRANSFORMER_RATE_RANGE if contains_self_attention(network) else (1, 1)
    multipliers = np.ones(len(variables))
    depth_factors = np.geomspace(first, last, int(is_pretrained.sum()))
    multipliers[is_pretrained] = recipe.backbone_rate * depth_factors
    return multipliers.tolist()
