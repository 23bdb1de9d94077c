"""Select the training devices, through each backend's own distribution API."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_fanl.backend import enable_compilation_cache, list_gpu_names
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.gpus import list_nvidia_gpus

MAX_DEVICES = 256
PROCESS_COUNT_VARIABLE = "KERAS_DISTRIBUTION_NUM_PROCESSES"


@dataclass(frozen=True)
class Devices:
    """The devices of a training run. The default is a single device.

    Attributes:
        count: The number of devices, over all workers.
        strategy: TensorFlow's `MirroredStrategy`.
        distribution: JAX's `keras.distribution.DataParallel`.
        worker_index: This process's index. Only worker 0, the chief, writes files.
        worker_count: The number of processes.
        unused_count: The number of further devices, which the torch backend cannot use.
        forces_cpu: Whether the CPU was requested explicitly.
    """

    count: int = 1
    strategy: Any = None
    distribution: Any = None
    worker_index: int = 0
    worker_count: int = 1
    unused_count: int = 0
    forces_cpu: bool = False

    @property
    def gpu_names(self) -> list[str]:
        """The model names of the GPUs among the devices."""
        return [] if self.forces_cpu else list_gpu_names()[: self.count]

    def format_name(self) -> str:
        """Return a description such as "the CPU" or "2 × NVIDIA H100"."""
        if names := self.gpu_names:
            model = ", ".join(dict.fromkeys(names))
            return model if self.count == 1 else f"{self.count} × {model}"
        return "the CPU" if self.count == 1 else f"{self.count} CPU devices"

    def iter_warnings(self) -> Iterator[str]:
        """Yield a message for each kind of device that is present but unused."""
        if self.unused_count:
            yield "The torch backend trains on one device. TensorFlow and JAX use several."
        if not (self.forces_cpu or self.gpu_names) and (names := list_nvidia_gpus()):
            yield (
                f"The GPU ({names[0]}) is unused, because {keras.backend.backend()} cannot see it. "
                "Install the CUDA libraries with `pip install 'keras-fanl[cuda]'`, and select "
                "the backend with KERAS_BACKEND=jax."
            )

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context in which to create distributed variables."""
        distributor = self.strategy or self.distribution
        return distributor.scope() if distributor else nullcontext()

    @contextmanager
    def suspend_distribution(self) -> Iterator[None]:
        """Run the block on one device, inside the scope of a JAX distribution."""
        previous = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            yield
        finally:
            keras.distribution.set_distribution(previous)

    def broadcast_from_chief(self, arrays: Any) -> Any:
        """Return the chief's `arrays` on every worker."""
        if self.worker_count == 1:
            return arrays
        from jax.experimental import multihost_utils

        return multihost_utils.broadcast_one_to_all(arrays)

    def decorrelate_seeds(self, model: keras.Model) -> None:
        """Offset each `MirroredStrategy` replica's seeds, so that its dropout masks differ."""
        if self.strategy is None:
            return
        weight_ids = set(map(id, model.weights))
        for seed in (variable for variable in model.variables if id(variable) not in weight_ids):
            replica_seeds = self.strategy.experimental_local_results(seed.value)
            for replica_index, replica_seed in enumerate(replica_seeds):
                replica_seed.assign_add([replica_index * 1_000_003, 0])


ONE_DEVICE = Devices()


def select_devices(devices: str | Devices | None = None) -> Devices:
    """Configure the backend for `devices`.

    Args:
        devices: `"gpu:N"`, `"cpu:N"` for logical CPU devices, or `None` for every visible GPU.

    Raises:
        InputError: If the devices do not exist, or if logical devices or workers are requested
            after the backend's first operation.
    """
    if isinstance(devices, Devices):
        return devices
    device_type, count = "gpu", None
    if devices is not None:
        match = re.fullmatch(r"(cpu|gpu):(\d{1,3})", devices.lower())
        if not match or not 1 <= int(match[2]) <= MAX_DEVICES:
            raise InputError(
                f"`devices` must be gpu:N or cpu:N, with N from 1 to {MAX_DEVICES}. "
                f"Received: devices={devices!r}"
            )
        device_type, count = match[1], int(match[2])
    backend = keras.backend.backend()
    if backend != "jax" and PROCESS_COUNT_VARIABLE in os.environ:
        raise InputError(
            f"{PROCESS_COUNT_VARIABLE} requires the JAX backend. Received: backend={backend!r}"
        )
    select = {"tensorflow": _select_tensorflow, "jax": _select_jax, "torch": _select_torch}[backend]
    enable_compilation_cache()
    return replace(select(device_type, count), forces_cpu=device_type == "cpu")


def _select_tensorflow(device_type: str, count: int | None) -> Devices:
    import tensorflow as tf

    if device_type == "cpu":
        cpu = tf.config.list_physical_devices("CPU")[0]
        if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) < (count or 1):
            with _require_uninitialized_backend():
                logical_devices = [tf.config.LogicalDeviceConfiguration()] * (count or 1)
                tf.config.set_logical_device_configuration(cpu, logical_devices)
    available = tf.config.list_logical_devices(device_type.upper())
    names = _take_devices([device.name for device in available], count)
    overrides_gpu = device_type == "cpu" and tf.config.list_logical_devices("GPU")
    if len(names) < 2 and not overrides_gpu:
        return ONE_DEVICE
    return Devices(len(names), strategy=tf.distribute.MirroredStrategy(names))


def _select_jax(device_type: str, count: int | None) -> Devices:
    import jax

    with _require_uninitialized_backend():
        cpu_count = max(jax.config.jax_num_cpu_devices, 1)  # type: ignore[attr-defined]
        if device_type == "cpu" and (count or 1) > cpu_count:
            jax.config.update("jax_num_cpu_devices", count)
        if PROCESS_COUNT_VARIABLE in os.environ and not jax.distributed.is_initialized():
            keras.distribution.initialize()
    available = jax.devices("cpu") if device_type == "cpu" else jax.devices()
    available = [device for device in available if count is None or device.platform == device_type]
    selected = []
    for worker_index in range(jax.process_count()):
        local_devices = [device for device in available if device.process_index == worker_index]
        selected += _take_devices(local_devices, count)
    if selected == jax.devices()[:1]:
        return ONE_DEVICE
    return Devices(
        len(selected),
        distribution=keras.distribution.DataParallel(devices=selected, auto_shard_dataset=False),
        worker_index=jax.process_index(),
        worker_count=jax.process_count(),
    )


def _select_torch(device_type: str, count: int | None) -> Devices:
    import torch

    gpu_count = torch.cuda.device_count()
    if device_type == "gpu" and count is not None:
        _take_devices(list(range(gpu_count)), 1)
    elif device_type == "cpu" and gpu_count:
        raise InputError(
            "`devices` cannot move the torch backend off the GPU. Set KERAS_TORCH_DEVICE=cpu "
            f"instead. Received: devices='cpu:{count}'"
        )
    return Devices(unused_count=max(count or gpu_count, 1) - 1)


def _take_devices(available: list[Any], count: int | None) -> list[Any]:
    if count is not None and len(available) < count:
        raise InputError(f"`devices` requests {count} devices. Available: {len(available)}")
    return available[:count]


@contextmanager
def _require_uninitialized_backend() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"`devices` must be set before any Keras operation: {error}") from error
