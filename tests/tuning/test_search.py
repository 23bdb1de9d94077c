import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_fanl
from keras_fanl import InputError
from keras_fanl.training import Config
from keras_fanl.tuning import FANLHyperModel
from tests.helpers import make_dataset, write_npz
from tests.tuning import fake_training


@pytest.fixture(autouse=True)
def _skip_clear_session(monkeypatch):
    """Its garbage collection would dominate these tests, which build no model."""
    monkeypatch.setattr(keras.utils, "clear_session", lambda: None)


@pytest.mark.parametrize("tuner", ["bayesian", "random", "hyperband"])
def test_tune_resumes_after_interrupt_and_writes_best_config(monkeypatch, tuner):
    configs = []

    def evaluate_config(hypermodel, config):
        configs.append(config)
        if len(configs) == 4:
            raise KeyboardInterrupt
        return fake_training.compute_fake_scores(hypermodel, config)

    monkeypatch.setattr(FANLHyperModel, "evaluate_config", evaluate_config)
    options = {"tuner": tuner, "trials": 10, "epochs": 4, "top": 2}
    with pytest.raises(KeyboardInterrupt):
        keras_fanl.tune(write_npz("data.npz", (65, 40, 33)), "out", **options)
    with pytest.raises(InputError, match="data or settings"):
        keras_fanl.tune("data.npz", "out", **options, seed=3)
    result = keras_fanl.tune("data.npz", "out", **options)
    expected_count = 10 + 1 + 3 * 3  # Trials, the interrupted trial, and candidates × seeds
    assert len(configs) == expected_count
    assert configs[3] == configs[4]
    assert "is significant" in result.format_summary()

    best = Config.resolve("out/best.toml")
    assert best.model["num_clusters"] == max(config.model["num_clusters"] for config in configs)
    assert (best.data, best.recipe.epochs) == (str(Path("data.npz").resolve()), None)
    assert configs[-1].model["reduction_ratios"] == [4, 4, 8, 8, 16]
    events = EventAccumulator(str(next(Path("out/logs").glob("[0-9]*")))).Reload()
    assert events.PluginTagToContent("hparams")
    assert keras_fanl.tune("data.npz", "out", **options) == result
    assert len(configs) == expected_count


def test_tune_starts_no_trial_after_time_limit(monkeypatch):
    monkeypatch.setattr(FANLHyperModel, "evaluate_config", fake_training.compute_fake_scores)
    assert len(keras_fanl.tune(make_dataset(), "out", minutes=1e-6).leaderboard) == 1


def test_tune_reports_first_error_when_every_trial_fails(monkeypatch):
    messages = iter(["out of memory", "second error"])

    def raise_error(*_):
        raise RuntimeError(next(messages))

    monkeypatch.setattr(FANLHyperModel, "evaluate_config", raise_error)
    with pytest.raises(InputError, match="The first error: out of memory"):
        keras_fanl.tune(make_dataset(), "out", trials=2)


@pytest.mark.parametrize("name", ["best.toml", "results.json", "search.json"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_tune_never_replaces_file_that_it_did_not_write(monkeypatch, name, is_resumed):
    monkeypatch.setattr(FANLHyperModel, "evaluate_config", fake_training.compute_fake_scores)
    if is_resumed:
        keras_fanl.tune(make_dataset(), "out", trials=1)
    path, content = Path("out", name), '{"repeats": {}}'
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    monkeypatch.setattr(FANLHyperModel, "evaluate_config", lambda *_: pytest.fail("A trial ran."))
    with pytest.raises(InputError, match="data or settings" if name == "search.json" else name):
        keras_fanl.tune(make_dataset(), "out", trials=2)
    assert path.read_text() == content


def test_tune_keeps_file_created_during_search(monkeypatch):
    def evaluate_config(hypermodel, config):
        Path("out/best.toml").write_text("seed = 7")
        return fake_training.compute_fake_scores(hypermodel, config)

    monkeypatch.setattr(FANLHyperModel, "evaluate_config", evaluate_config)
    with pytest.raises(InputError, match=r"best\.toml"):
        keras_fanl.tune(make_dataset(), "out", trials=1)
    assert Path("out/best.toml").read_text() == "seed = 7"


def test_tune_distributes_trials_over_two_workers():
    write_npz("data.npz", (65, 40, 33))
    Path("out/trials").mkdir(parents=True)  # As created by a worker that starts before the chief
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": port}
    command = [sys.executable, fake_training.__file__]
    processes = [
        subprocess.Popen(command, env={**environment, "KERASTUNER_TUNER_ID": tuner_id})
        for tuner_id in ("chief", *fake_training.WORKER_IDS)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    assert len(json.loads(Path("out/results.json").read_text())["leaderboard"]) == 6
