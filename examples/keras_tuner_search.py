"""Tune FANL-CNN with `FANLHyperModel` and a built-in KerasTuner tuner."""

from pathlib import Path

import keras_tuner

from keras_fanl.tuning import FANLHyperModel

hypermodel = FANLHyperModel("digits", epochs=2)
tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=2, directory="runs")
tuner.search(verbose=0)

best_config = hypermodel.configured(tuner.get_best_hyperparameters()[0])
best_config.save(Path("runs/best.toml"))  # For `keras-fanl train --config`
print(best_config.model)
