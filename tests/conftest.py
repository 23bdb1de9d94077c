import gc
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # For subprocesses
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = os.devnull
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As on the command line
# The workers occupy every core, so further threads would only busy-wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Compiling takes longer than running these small models.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.

import filelock
import hypothesis
import keras
import pytest

import keras_fanl
from keras_fanl.backend import has_gpu
from keras_fanl.training.recipes import resolve_plan
from tests.helpers import BACKEND, CLASS_NAMES, run_eagerly, write_npz

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")
keras.config.disable_traceback_filtering()

# These test what users run, so on a GPU they keep its default precision, TF32.
DEFAULT_PRECISION_DIRECTORIES = ("benchmarking", "cli", "training", "tuning", "workflows")


def pytest_collection_finish():
    """Keep the garbage collector from rescanning the imported frameworks."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, shared_directory, monkeypatch):
    """Give each test its own home and working directory, seed and logger state."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_directory / "cache"))  # For ONNX conversions
    monkeypatch.chdir(tmp_path)
    for name, value in ("propagate", True), ("handlers", []):  # The command line changes both.
        monkeypatch.setattr(logging.getLogger("keras_fanl"), name, value)
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _select_gpu_precision(request, monkeypatch):
    """Disable TF32 for the tests that compare equations with an oracle to float32 precision."""
    if BACKEND == "torch":  # The tests of resuming compare weights bit for bit.
        monkeypatch.setattr("torch.backends.cudnn.deterministic", True)
    if request.path.parent.name in DEFAULT_PRECISION_DIRECTORIES or not has_gpu():
        yield
    elif BACKEND == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
    elif BACKEND == "torch":
        monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
        yield
    else:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)
        yield
        tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture
def eager_execution():
    with run_eagerly():
        yield


@pytest.fixture
def one_step_training(monkeypatch, eager_execution):
    """Shorten each training plan to one step. The model and everything around it stay real."""

    def resolve_short_plan(*arguments):
        return replace(resolve_plan(*arguments), epochs=1, steps_per_epoch=1)

    monkeypatch.setattr("keras_fanl.training.model_factory.resolve_plan", resolve_short_plan)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all xdist workers of this session see."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session")
def data_file(shared_directory):
    path = shared_directory / "blobs.npz"
    with filelock.FileLock(shared_directory / "data.lock"):
        return path if path.exists() else write_npz(path, class_names=CLASS_NAMES)


@pytest.fixture(scope="session")
def trained_run(shared_directory, data_file):
    """FANL-CNN, trained once on 500 images. A test that writes to it takes `run_directory`."""
    settings = {"epochs": 4, "modality": "microscopy", "verbose": False}
    with filelock.FileLock(shared_directory / "run.lock"):
        return keras_fanl.train(data_file, shared_directory / "blobs", resume=True, **settings)


@pytest.fixture
def run_directory(trained_run):
    return Path(shutil.copytree(trained_run.path, "run"))


@pytest.fixture(scope="session")
def format_1_directory(tmp_path_factory):
    """The extracted `fixtures/format_1.tar.xz`. A test copies what it modifies."""
    directory = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/format_1.tar.xz", directory)
    for path in [*directory.glob("runs/*/run.json"), *directory.glob("runs/*/config.toml")]:
        path.write_text(path.read_text().replace("<root>", directory.as_posix()))
    return directory
