"""
Title: FANL in a custom model
Description: Tune a model with FANL, monitor it in TensorBoard, and write an evaluation report.
"""

import keras
import keras_tuner
from keras import layers

import keras_fanl
from keras_fanl.layers import FANL

"""
## Load the data

Each split is an `(images, labels)` pair of NumPy arrays: here, handwritten digits of 8×8 pixels.
"""

train, val, test = keras_fanl.datasets.load("digits").splits.values()

"""
## Define the model

`declare_hyperparameters` adds the number of clusters and the reduction ratio to the search space.
With `normalize=True`, the channel gate keeps responding to its input during training.
"""


def build_model(hp):
    arguments = keras_fanl.tuning.declare_hyperparameters(hp, reduction_ratios=(2, 4))
    inputs = keras.Input((8, 8, 1))
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.Rescaling(1 / 255)(inputs))
    x = layers.Conv2D(32, 3, strides=2, activation="relu")(x)
    x = FANL(normalize=True, name="fanl", **arguments)(x)
    model = keras.Model(inputs, layers.Dense(10)(layers.Flatten()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.003), loss, metrics=["accuracy"])
    return model


"""
## Tune

The search holds out part of the training split, because the validation split will calibrate the
referral threshold. Raise `max_trials` and `epochs` for a real search.
"""

tuner = keras_tuner.RandomSearch(build_model, "val_accuracy", max_trials=2, directory="runs")
tuner.search(*train, validation_split=0.2, epochs=2, verbose=0)
best_hyperparameters = tuner.get_best_hyperparameters()[0]
print("Best hyperparameters:", best_hyperparameters.values)

"""
## Train

`tensorboard --logdir logs` shows the layer's fusion weights, gate variation and attention maps.
"""

model = build_model(best_hyperparameters)
callback = keras_fanl.callbacks.FANLTensorBoard("logs", val.images[:32])
model.fit(*train, validation_data=tuple(val), epochs=10, callbacks=[callback], verbose=0)

"""
## Evaluate

`create_run` adds an uncertainty head and a calibration. `evaluate` then writes `report.html`.
"""

run = keras_fanl.create_run(model, (train, val, test), "runs/custom", overwrite=True)
evaluation = keras_fanl.evaluate(run, keras_fanl.datasets.from_arrays(train, val, test), quick=True)
print(f"Test accuracy: {evaluation['metrics']['accuracy']:.1%}")
print("Report:", run.path / "report.html")
