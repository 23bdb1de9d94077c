import errno
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_fanl
from keras_fanl import InputError
from keras_fanl.training.sampler import BatchSampler
from keras_fanl_cli.main import main
from tests.helpers import make_dataset, train_minimal, write_npz


def have_equal_weights(first, second):
    weights = first.model.get_weights(), second.model.get_weights()
    return all(map(np.array_equal, *weights, strict=True))


@pytest.mark.every_backend
def test_checkpoint_survives_a_full_disk_and_resumes_exactly(monkeypatch):
    def save_until_disk_is_full(path, *arrays, val_losses):
        savez(path, *arrays, val_losses=val_losses)
        if len(val_losses) == 2:
            Path(path).write_text("a truncated file")
            raise OSError(errno.ENOSPC, "No space left on device")

    settings, savez = {"epochs": 3, "recipe": "paper", "batch_size": 16}, np.savez
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", save_until_disk_is_full)
        with pytest.raises(OSError, match="No space"):
            train_minimal(make_dataset(), **settings)
    for arguments, message in [
        (settings, "unfinished run"),
        ({**settings, "resume": True, "seed": 5}, "another seed"),
    ]:
        with pytest.raises(InputError, match=message):
            train_minimal(make_dataset(), **arguments)
    with pytest.raises(InputError, match="other data"):
        keras_fanl.train(make_dataset((9, 9)), "out", resume=True)
    expected = train_minimal(make_dataset(), "uninterrupted", **settings)
    assert have_equal_weights(keras_fanl.train(make_dataset(), "out", resume=True), expected)
    assert not Path("out/unfinished").exists()
    assert have_equal_weights(keras_fanl.train(make_dataset(), "out", resume=True), expected)


def test_training_resumes_after_signals_and_locks_out_a_second_writer():
    command = ["train", write_npz("own.npz", (130, 40, 30)), "--out", "out", "--resume"]
    command += ["--epochs", "30", "--attention", "none"]
    checkpoint, rng = Path("out/unfinished/checkpoint.npz"), np.random.default_rng(0)
    # A child of a background job would inherit an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    for signal_number in signal.SIGKILL, signal.SIGTERM, signal.SIGINT:
        start_time = time.time()
        process = subprocess.Popen(
            [sys.executable, "-m", "keras_fanl_cli", *command], preexec_fn=restore_sigint
        )
        while process.poll() is None:
            if checkpoint.exists() and checkpoint.stat().st_mtime > start_time:
                break
            time.sleep(0.02)
        with pytest.raises(InputError, match="Another process"):
            train_minimal(make_dataset(), overwrite=True)
        time.sleep(rng.uniform(0, 0.2))
        process.send_signal(signal_number)
        assert process.wait(120) != 0
    assert main(command) == 0
    expected = train_minimal("own.npz", "uninterrupted", epochs=30)
    assert have_equal_weights(keras_fanl.load("out"), expected)


def test_non_finite_loss_keeps_the_last_finite_model(monkeypatch):
    def get_batch_with_nan(self, index):
        inputs, targets = get_batch(self, index)
        return inputs, targets * np.float32(np.nan if index == 4 else 1)

    get_batch = BatchSampler.__getitem__
    monkeypatch.setattr(BatchSampler, "__getitem__", get_batch_with_nan)
    with pytest.raises(FloatingPointError, match=r"epoch 3.*out/unfinished/model\.keras"):
        train_minimal(make_dataset(), epochs=4)
    model = keras.saving.load_model("out/unfinished/model.keras")
    outputs = model.predict_on_batch(make_dataset().split("test").images)
    assert np.isfinite(outputs["probabilities"]).all()
