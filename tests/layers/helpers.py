"""Layer calls that JAX compiles as a whole, which is far faster than one operation at a time."""

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import jit_if_jax
from tests.helpers import draw_normal, to_numpy, to_tensor


def call_layer(layer, x, **arguments):
    """Return `layer(x, **arguments)` as NumPy arrays, for NumPy arrays as tensor arguments."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    if not layer.built:
        layer.build(*(array.shape for array in (x, arrays.get("guide")) if array is not None))
    variables = layer.non_trainable_variables

    def call_statelessly(x, tensors):
        with keras.StatelessScope() as scope:
            outputs = layer(x, **(arguments | tensors))
        return outputs, [scope.get_current_value(variable) for variable in variables]

    tensors = keras.tree.map_structure(
        lambda a: ops.convert_to_tensor(a, a.dtype.name), (x, arrays)
    )
    outputs, new_values = jit_if_jax(call_statelessly)(*tensors)
    for variable, value in zip(variables, new_values, strict=True):
        if value is not None:
            variable.assign(value)
    return to_numpy(outputs)


def compute_gradients(layer, x, **arguments):
    """Return the gradients of a weighted sum of the outputs: for `x`, then for each weight."""
    state = [variable.value for variable in layer.non_trainable_variables]
    coefficients = to_tensor(draw_normal(*x.shape, seed=1) / x.size)

    def compute_loss(x, *weights):
        y, _ = layer.stateless_call(weights, state, x, **arguments)
        return ops.cast(y, "float32") * coefficients

    tensors = [to_tensor(x), *(to_tensor(weight.numpy()) for weight in layer.trainable_weights)]
    differentiate = ops.grad(compute_loss, argnums=tuple(range(len(tensors))))
    return to_numpy(jit_if_jax(differentiate)(*tensors))
