"""Operations whose implementation or behaviour differs between the Keras backends."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.types import Tensor

MAX_CACHE_BYTES = 2**30


def all_reduce(operation: str, tensors: Any) -> Any:
    """Reduce tensors over the replicas of the current TensorFlow strategy, differentiably.

    JAX reduces over a sharded batch by itself, so other backends return `tensors` unchanged.

    Args:
        operation: `"sum"` or `"mean"`.
        tensors: A tensor or a nested structure of tensors.

    Returns:
        The reduced tensors, in the same structure.
    """
    if keras.backend.backend() != "tensorflow":
        return tensors
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return tensors
    return context.all_reduce(operation, tensors)


def matmul_full_precision(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two float32 matrices without rounding them to TF32, as a GPU does by default."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.numpy.matmul(left, right, precision="highest")
    if not has_gpu():
        return left @ right
    # TensorFlow and torch have only a global switch, which would slow down the convolutions too.
    return ops.cast(ops.cast(left, "float64") @ ops.cast(right, "float64"), "float32")


def list_gpu_names() -> list[str]:
    """Return the model name of each accelerator that the backend sees."""
    if keras.backend.backend() == "torch":
        import torch

        if torch.backends.mps.is_available():
            return ["Apple GPU"]
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if keras.backend.backend() == "jax":
        import jax

        return [device.device_kind for device in jax.devices() if device.platform != "cpu"]
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [detail.get("device_name", "GPU") for detail in details]


def has_gpu() -> bool:
    """Return whether the backend sees an accelerator that multiplies with reduced precision."""
    if keras.backend.backend() == "torch":
        import torch

        return torch.cuda.is_available()  # Unlike the names, `torch.compile` can trace this.
    return bool(list_gpu_names())


def is_torch_compiling() -> bool:
    """Return whether `torch.compile` is tracing the caller."""
    if keras.backend.backend() != "torch":
        return False
    import torch

    return torch.compiler.is_compiling()


def convert_constant(array: np.ndarray, dtype: str) -> Tensor:
    """Convert `array` to a tensor. `torch.compile` cannot trace Keras's conversion of arrays."""
    if keras.backend.backend() != "torch":
        return ops.convert_to_tensor(array.astype(dtype), dtype)
    import torch

    return ops.convert_to_tensor(torch.from_numpy(array), dtype)


def enable_compilation_cache() -> None:
    """Keep JAX's compiled programs on disk, unless the user has configured a cache."""
    if keras.backend.backend() != "jax":
        return
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        keras_home = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(keras_home / "keras_fanl" / "jax_cache"))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)


@contextmanager
def skip_graph_optimization() -> Iterator[None]:
    """Run the block without TensorFlow's graph optimizer, Grappler.

    It takes as long as tracing does, which only a long computation repays.
    """
    if keras.backend.backend() != "tensorflow":
        yield
        return
    import tensorflow as tf

    option = "disable_meta_optimizer"
    previous = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({option: previous})


def jit_if_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as a whole on JAX, which otherwise compiles each operation separately."""
    if keras.backend.backend() != "jax":
        return function
    import jax

    return jax.jit(function)


def wrap_gradient(compute_gradient: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Adapt a function to `ops.custom_gradient`, which passes `upstream` by keyword on torch."""

    def call_gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
        return compute_gradient(args[0] if upstream is None else upstream)

    return call_gradient
