import os
import sys

import pytest

from keras_fanl_cli import backend
from keras_fanl_runtime.gpus import list_nvidia_gpus


@pytest.fixture
def fake_nvidia_smi(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text(f"#!{sys.executable}\nprint('NVIDIA H100')")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("fake_nvidia_smi")
@pytest.mark.parametrize(
    ("with_gpu", "expected"),
    [([], "tensorflow"), (["torch"], "torch"), (["tensorflow", "jax"], "jax")],
)
def test_backend_that_sees_a_gpu_is_chosen(monkeypatch, with_gpu, expected):
    for name in backend.GPU_PROBES:
        monkeypatch.setitem(backend.GPU_PROBES, name, f"assert {name in with_gpu}")
    assert backend.choose_backend(list(backend.CPU_BACKENDS)) == expected


@pytest.mark.usefixtures("fake_nvidia_smi")
def test_hidden_gpus_are_not_listed(monkeypatch):
    assert list_nvidia_gpus() == ["NVIDIA H100"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert list_nvidia_gpus() == []
