import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_fanl.training import Config, Recipe, residency, trainer
from tests.helpers import BACKEND, make_dataset


@given(st.integers(1, 2000))
def test_steps_per_execution_divide_the_epoch(steps_per_epoch):
    step_count = residency.choose_steps_per_execution(steps_per_epoch)
    assert steps_per_epoch % step_count == 0
    assert step_count > 1 or steps_per_epoch == 1 or steps_per_epoch >= 32**2


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND != "jax", reason="only JAX keeps the images on the device")
def test_resident_training_gives_the_same_weights_and_resumes_exactly(monkeypatch, tmp_path):
    def train_linear_model(is_resident, checkpoint_path=None, callbacks=()):
        monkeypatch.setattr(trainer, "should_keep_on_device", lambda *_: is_resident)
        keras.utils.set_random_seed(0)
        layers = [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(3)]
        network = keras.Sequential(layers)
        options = {"network": network, "checkpoint_path": checkpoint_path, "callbacks": callbacks}
        trainer.train_network(Config(recipe=Recipe(2, batch_size=8)), make_dataset(), **options)
        return network.get_weights()[0]

    class StopTraining(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = True

    monkeypatch.setattr(residency, "STEPS_PER_EXECUTION", 4)
    expected = train_linear_model(True)
    assert_allclose(train_linear_model(False), expected, atol=1e-4)
    train_linear_model(True, tmp_path / "checkpoint.npz", [StopTraining()])
    assert np.array_equal(train_linear_model(True, tmp_path / "checkpoint.npz"), expected)
