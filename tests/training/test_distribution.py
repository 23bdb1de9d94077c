import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError
from keras_fanl.training import Config, distribution
from keras_fanl.training.distribution import Devices, select_devices
from keras_fanl.training.model_factory import log_training_plan
from tests.helpers import BACKEND, make_dataset, make_split, run_python, train_minimal, write_npz

TRAIN_COMMAND = ["-m", "keras_fanl_cli", "train", "own.npz", "--epochs=4", "--attention=none"]


def compute_accuracy(run):
    images, labels = make_split(200, 5)
    return np.mean(run.predict(images)["logits"].argmax(1) == labels)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_two_devices_give_the_weights_of_one(backend):
    run_python(Path(__file__).with_name("compare_devices.py"), "cpu:2", backend=backend)
    results = np.load("results.npz")
    assert results["count"] == 2
    assert np.abs(results["one"] - results["initial"])[:108].max() > 1e-4  # The first kernel
    assert_allclose(results["several"], results["one"], atol=1e-5)
    assert_allclose(results["several_logs"], results["one_logs"], atol=1e-4)
    assert not np.array_equal(*results["masks"])


def test_two_workers_train_one_model_and_the_chief_writes_it():
    write_npz("own.npz", (130, 40, 30))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = {
        **{k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
        "KERAS_BACKEND": "jax",
        "KERAS_DISTRIBUTION_JOB_ADDRESSES": address,
        "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
    }
    workers = [
        subprocess.Popen(
            [sys.executable, *TRAIN_COMMAND, "--out", f"run{index}"],
            env={**environment, "KERAS_DISTRIBUTION_PROCESS_ID": str(index)},
        )
        for index in range(2)
    ]
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert not Path("run1").exists()
    run = keras_fanl.load("run0")
    assert run.record["devices"] == 2
    assert compute_accuracy(run) > 0.75


def test_mirrored_run_saves_a_model_that_torch_loads():
    write_npz("own.npz", (130, 40, 30))
    run_python(*TRAIN_COMMAND, "--devices", "cpu:2", backend="tensorflow")
    code = "import keras_fanl, numpy as np;"
    code += "keras_fanl.load('runs/own').predict(np.full((1, 12, 12, 3), 9))"
    run_python("-c", code, backend="torch")
    run = keras_fanl.load("runs/own")
    assert run.record["devices"] == 2
    assert '"synchronized": true' not in run.model.to_json()
    assert compute_accuracy(run) > 0.75


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND != "torch", reason="the other backends use several devices")
def test_torch_warns_that_it_uses_one_device(caplog, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    log_training_plan(Config(), make_dataset(), select_devices("cpu:2"))
    assert "trains on one device" in caplog.text


@pytest.mark.parametrize(
    ("devices", "visible", "name", "warns"),
    [
        (Devices(), [], "the CPU", True),
        (Devices(forces_cpu=True), ["H100"], "the CPU", False),
        (Devices(), ["H100", "H100"], "H100", False),
        (Devices(2), ["H100", "H100"], "2 × H100", False),
    ],
)
def test_devices_are_named_and_an_unused_gpu_is_reported(
    monkeypatch, devices, visible, name, warns
):
    monkeypatch.setattr(distribution, "list_gpu_names", lambda: visible)
    monkeypatch.setattr(distribution, "list_nvidia_gpus", lambda: ["H100"])
    assert devices.format_name() == name
    assert ["(H100) is unused" in message for message in devices.iter_warnings()] == [True] * warns


@pytest.mark.parametrize(
    ("devices", "message"), [("gpu:99", "requests 99"), ("all", "gpu:N or cpu:N")]
)
def test_train_rejects_unavailable_devices(devices, message):
    with pytest.raises(InputError, match=message):
        train_minimal(make_dataset(), devices=devices)
