import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

EXPECTED_OUTPUT = {
    "backbone": r"before training: 0\.0\n",
    "custom_model": r"num_clusters(?s:.*)Test accuracy: (9\d|100)\.\d%",
    "image_directory": r"digit \d \(",
    "keras_hub_backbone": r"before training: 0\.0\n(?s:.*)_fanl \(4, 4, 4, 1\)",
    "keras_tuner_search": "num_clusters",
    "masked_sequence": r"accuracy: (9\d|100)\.\d%\nEffect of padding: 0\.00000[01]",
    "mirrored_strategy": r"Accuracy: [89]\d\.\d%",
    "signals_and_volumes": r"\(8, 8, 8, 1\) ([6-9]\d|100)",
    "uncertainty_head": r"50% coverage: (99|100)\.\d%",
    "unet": r"Pixel accuracy: [89]\d\.\d%",
}
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
DDP_SCRIPT = """
import keras, numpy as np, sys, torch
from keras_fanl.layers import FANL
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
x = inputs = keras.Input((6, 6, 8))
for options in {}, {"membership_only": True, "spatial_gate": False}, {"guidance": False}:
    x = FANL(**options)(x, guide=inputs)
model = torch.nn.parallel.DistributedDataParallel(keras.Model(inputs, x))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.rand(4, 6, 6, 8) + rank, training=True).mean().backward()
    optimizer.step()
print([weight.value.sum().item() for weight in model.module.trainable_weights])
"""


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_example_prints_expected_output(name, monkeypatch, capsys, request):
    if name in ("image_directory", "keras_tuner_search"):  # They print no accuracy.
        request.getfixturevalue("one_step_training")
    path = str(ROOT / f"examples/{name}.py")
    if name == "mirrored_strategy":  # Logical devices can be configured only in a new process.
        output = run_python(path, backend="tensorflow").stdout
    else:
        monkeypatch.setattr(sys, "argv", [path])
        runpy.run_path(path, run_name="__main__")
        output = capsys.readouterr().out
    assert re.search(EXPECTED_OUTPUT[name], output), output


def test_torch_ddp_keeps_fanl_weights_equal_across_ranks(tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    commands = [[sys.executable, "-c", DDP_SCRIPT, rank, tmp_path / "store"] for rank in "01"]
    workers = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE) for c in commands]
    try:
        first, second = (worker.communicate(timeout=300)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first == second != b""
