"""Build new Functional models from the graph of an existing model, which is never modified."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import KerasTensor

from keras_fanl.graph.traversal import is_atomic_model, is_graph, to_functional
from keras_fanl_runtime.errors import InputError


def call_inline(model: keras.Model, inputs: Any) -> Any:
    """Call the layers of `model` on `inputs`, so that they join the caller's graph unnested."""
    if not is_graph(model):
        return model.call(inputs)
    outputs = keras.Function(model.inputs, model.outputs).call(keras.tree.flatten(inputs))
    if len(outputs) == 1:
        return outputs[0]
    return keras.tree.pack_sequence_as(model.output, outputs)


def rewrite_graph(
    model: keras.Model, call_function: Callable[..., Any], inputs: Any = None
) -> keras.Model:
    """Return a Functional model in which `call_function` replaces each call of an operation.

    Args:
        model: A Functional or built Sequential model. Nested models are not entered.
        call_function: Called as `call_function(operation, *args, **kwargs)` with symbolic tensors.
        inputs: New `keras.Input` tensors in the structure of `model.input`. Defaults to copies.
    """
    graph = to_functional(model)
    if inputs is None:
        inputs = keras.tree.map_structure(_copy_input, graph.input)
    clone = keras.models.clone_model(graph, inputs, lambda operation: operation, call_function)
    return keras.Model(inputs, clone.output, name=model.name)


def trace_graph(model: keras.Model, input_shape: Sequence[int]) -> keras.Model:
    """Return the layers of a single-input `model` as a Functional model with a static shape.

    Args:
        model: A Functional, Sequential or subclassed model. The result shares its weights.
        input_shape: The shape of one sample.

    Raises:
        InputError: If `model` does not accept symbolic tensors of that shape.
    """
    inputs = keras.Input(tuple(input_shape), name="images")
    try:
        return keras.Model(inputs, call_inline(model, inputs))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`model` must be traceable as a graph of Keras layers for inputs of shape "
            f"{tuple(input_shape)}. Tracing '{model.name}' failed: {error}"
        ) from error


def flatten_graph(model: keras.Model) -> keras.Model:
    """Return a Functional `model` with its nested models inlined, except the atomic ones."""

    def is_inlined(operation: Any) -> bool:
        return isinstance(operation, keras.Model) and not is_atomic_model(operation)

    def call_unnested(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if is_inlined(operation):
            return call_inline(operation, args[0])
        return operation(*args, **kwargs)

    while any(map(is_inlined, model.layers)):
        model = rewrite_graph(model, call_unnested)
    return model


def install_call_hooks(
    model: keras.Model, hooks: Mapping[int, Callable[..., Any]], inputs: Any = None
) -> keras.Model:
    """Return a model that shares the weights of `model` and calls hooks instead of some layers.

    Args:
        model: A Functional or built Sequential model. Nested models are entered.
        hooks: For `id(layer)`, a function `hook(layer, *args, **kwargs)` that runs on backend
            tensors and returns tensors shaped like the layer's output.
        inputs: As in `rewrite_graph`.
    """

    def call_hooked(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if id(operation) in hooks:
            hooked = _HookedCall(operation, hooks[id(operation)], (args, kwargs))
            return hooked([x for x in keras.tree.flatten((args, kwargs)) if _is_symbolic(x)])
        if is_graph(operation):
            return install_call_hooks(operation, hooks)(*args, **kwargs)
        if isinstance(operation, keras.Model):
            return install_call_hooks(trace_graph(operation, args[0].shape[1:]), hooks)(args[0])
        return operation(*args, **kwargs)

    return rewrite_graph(model, call_hooked, inputs)


class _HookedCall(keras.Layer):
    """One call of `layer`, routed through `hook`. Its input is the list of tensor arguments."""

    def __init__(self, layer: keras.Layer, hook: Callable[..., Any], arguments: Any) -> None:
        super().__init__(autocast=False)

        def bind_arguments(tensors: list[Any]) -> Any:
            remaining = iter(tensors)
            return keras.tree.map_structure(
                lambda value: next(remaining) if _is_symbolic(value) else value, arguments
            )

        self.layer, self.hook, self.bind_arguments = layer, hook, bind_arguments
        self.built = True

    def call(self, inputs: list[Any]) -> Any:
        args, kwargs = self.bind_arguments(inputs)
        return self.hook(self.layer, *args, **kwargs)

    def compute_output_spec(self, inputs: list[KerasTensor]) -> Any:
        args, kwargs = self.bind_arguments(inputs)
        return self.layer.compute_output_spec(*args, **kwargs)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, KerasTensor)


def _copy_input(tensor: KerasTensor) -> KerasTensor:
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)
