"""A replacement for training. As a script, it runs one process of a parallel search."""

import os
import time
from pathlib import Path

import keras

from keras_fanl.tuning import FANLHyperModel, tune

WORKER_IDS = ("tuner0", "tuner1")


def compute_fake_scores(hypermodel, config):
    assert list(hypermodel.dataset.splits) == ["train", "val"]
    return {"val_accuracy": config.model["num_clusters"] / 10 + config.seed / 1000, "val_loss": 1}


def compute_fake_scores_after_barrier(hypermodel, config):
    """Wait until every worker has a trial, so that none connects after the chief has exited."""
    Path(os.environ["KERASTUNER_TUNER_ID"]).touch()
    while not all(map(os.path.exists, WORKER_IDS)):
        time.sleep(0.1)
    return compute_fake_scores(hypermodel, config)


if __name__ == "__main__":
    keras.utils.clear_session = lambda: None
    FANLHyperModel.evaluate_config = compute_fake_scores_after_barrier
    tune("data.npz", "out", trials=6, tuner="random")
