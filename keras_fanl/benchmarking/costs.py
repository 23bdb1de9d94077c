"""Measure a network's parameter count, multiply-adds, latency and training time."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_fanl.datasets import Dataset
from keras_fanl.graph.rewriting import rewrite_graph
from keras_fanl.graph.runner import run_model
from keras_fanl.graph.traversal import iter_operations
from keras_fanl.layers import ConvBlock
from keras_fanl.training import Config
from keras_fanl.training.model_factory import build_network, plan_training
from keras_fanl.training.objective import compile_network
from keras_fanl.training.sampler import BatchSampler


def measure_costs(network: keras.Model) -> dict[str, float]:
    """Return the trainable parameter count, and the multiply-adds and median latency per image."""
    image = np.zeros((1, *network.input_shape[1:]), "float32")
    _, latency = _time_calls(lambda: run_model(network, image), repeat_count=50)
    return {
        "parameters": sum(math.prod(weight.shape) for weight in network.trainable_weights),
        "multiply_adds": count_multiply_adds(network, keras.Input(batch_shape=image.shape)),
        "latency_ms": round(1000 * latency, 3),
    }


def count_multiply_adds(operation: Any, *args: Any, **kwargs: Any) -> int:
    """Count the multiply-adds of the convolutions and dense layers in one call of `operation`.

    Args:
        operation: A model, a layer or a Keras operation. Its sublayers are traced symbolically.
        *args: The call's arguments, with symbolic tensors of static shape.
        **kwargs: The call's keyword arguments.

    Returns:
        The sum, over all kernels, of the kernel's size times the number of positions at which it
        is applied.
    """
    if hasattr(operation, "kernel"):
        outputs = operation.compute_output_spec(*args, **kwargs)
        return _count_positions(operation, args[0], outputs) * math.prod(operation.kernel.shape)
    if not any(hasattr(child, "kernel") for _, child in iter_operations(operation, sublayers=True)):
        return 0
    counts = []

    def count_and_call(child: Any, *args: Any, **kwargs: Any) -> Any:
        counts.append(count_multiply_adds(child, *args, **kwargs))
        return child(*args, **kwargs)

    rewrite_graph(_trace_call(operation, args, kwargs), count_and_call)
    return sum(counts)


def estimate_run_seconds(config: Config, dataset: Dataset) -> float:
    """Estimate the duration of one run on one device from six training steps."""
    plan = plan_training(config, dataset)
    model = compile_network(build_network(config, dataset), dataset, plan)
    batch = BatchSampler(dataset, plan, config.seed)[0]
    compile_seconds, step_seconds = _time_calls(lambda: model.train_on_batch(*batch), 5)
    # A validation step has no backward pass, so it takes about a third of a training step.
    validation_steps = len(dataset.split("val").labels) / plan.batch_size / 3
    step_count = plan.epochs * (plan.steps_per_epoch + validation_steps)
    return 2 * compile_seconds + step_seconds * step_count


def _count_positions(layer: keras.Layer, inputs: Any, outputs: keras.KerasTensor) -> int:
    output_size, kernel_shape = math.prod(outputs.shape), layer.kernel.shape
    match layer:
        case ConvBlock():  # `outputs` is pooled, so the positions follow from `inputs`.
            return math.prod(map(math.ceil, np.divide(inputs.shape[1:-1], layer.strides)))
        case keras.layers.DepthwiseConv2D():
            return output_size // math.prod(kernel_shape[-2:])
        case keras.layers.EinsumDense():  # (P, I) × (I, O) → (P, O), where I and O may be axes.
            return math.isqrt(math.prod(inputs.shape) * output_size // math.prod(kernel_shape))
        case _:
            return output_size // kernel_shape[-1]


def _trace_call(layer: keras.Layer, args: Any, kwargs: Any) -> keras.Model:
    """Return the body of `layer.call` as a Functional model."""
    inputs = []

    def replace_with_input(value: Any) -> Any:
        if not isinstance(value, keras.KerasTensor):
            return value
        inputs.append(keras.Input(batch_shape=value.shape, dtype=value.dtype))
        return inputs[-1]

    args, kwargs = keras.tree.map_structure(replace_with_input, (args, kwargs))
    # The inputs are outputs too, because Keras rejects a graph with an unused input.
    return keras.Model(inputs, keras.tree.flatten([layer.call(*args, **kwargs), inputs]))


def _time_calls(function: Callable[[], object], repeat_count: int) -> tuple[float, float]:
    """Return the duration of the first call and the median of `repeat_count` more, in seconds."""
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return durations[0], statistics.median(durations[1:])
