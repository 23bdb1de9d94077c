"""Select the Keras backend, which is fixed when Keras is first imported."""

import gc
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from keras_fanl_runtime.gpus import list_nvidia_gpus

# Fastest first, as measured in docs/performance.md
CPU_BACKENDS = ("tensorflow", "jax", "torch")
GPU_PROBES = {  # Each script succeeds if its backend sees a GPU.
    "jax": "import jax; jax.devices('gpu')",
    "tensorflow": "import tensorflow as tf; tf.config.list_physical_devices('GPU')[0]",
    "torch": "import torch; torch.cuda.current_device()",
}
GC_THRESHOLD = 200_000
TRAIN_EXTRA_MODULES = (
    *("filelock", "jinja2", "matplotlib", "natsort", "PIL", "pydantic"),
    *("scipy", "sklearn", "tabulate", "tensorboard", "tomli_w", "tqdm"),
)


@contextmanager
def initialize_backend(requested: str | None) -> Iterator[None]:
    """Import Keras on the `requested` backend, or else on the fastest one that is installed.

    The block runs after the import and before the backend's first operation.
    """
    installed = [name for name in CPU_BACKENDS if find_spec(name)]
    if not installed or not all(map(find_spec, TRAIN_EXTRA_MODULES)):
        raise SystemExit("keras-fanl: the command line needs: pip install 'keras-fanl[train]'")
    backend = requested or os.environ.get("KERAS_BACKEND") or choose_backend(installed)
    if backend not in installed:
        raise SystemExit(
            f"keras-fanl: error: --backend must be installed ({', '.join(installed)}). "
            f"Received: {backend}"
        )
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Importing and tracing create millions of long-lived objects, which take seconds to rescan.
    gc.set_threshold(GC_THRESHOLD)
    with _suppress_native_stderr():
        importlib.import_module("keras_fanl.backend").enable_compilation_cache()
        # TensorFlow warns of retracing when several models are each traced once.
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
        yield
        # The first operation initializes the devices, and logs about them.
        importlib.import_module("keras").ops.zeros(1)


def choose_backend(installed: list[str]) -> str:
    """Return the fastest of the `installed` backends that sees a GPU, or else the first.

    A backend is probed in a subprocess, since one that is imported here could not be unloaded.
    """
    # A JAX plug-in may drive a GPU of another vendor.
    if len(installed) > 1 and (list_nvidia_gpus() or find_spec("jax_plugins")):
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        for name in filter(installed.__contains__, GPU_PROBES):
            command = [sys.executable, "-P", "-c", GPU_PROBES[name]]
            if subprocess.run(command, env=environment, capture_output=True).returncode == 0:
                return name
    return installed[0]


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard the backends' start-up messages, which no log level suppresses."""
    original_stderr = os.dup(2)
    with open(os.devnull, "w") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
