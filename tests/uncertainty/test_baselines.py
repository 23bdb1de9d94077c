import keras
import numpy as np
import pytest
from scipy import special

from keras_fanl.uncertainty.baselines import make_mc_dropout_model
from tests.helpers import make_split

pytestmark = pytest.mark.every_backend


def test_mc_dropout_draws_new_masks_and_leaves_the_model_unchanged(trained_run):
    images = make_split(20, 3)[0].astype("float32")
    logits, model = (
        trained_run.predict(images)["logits"],
        make_mc_dropout_model(trained_run.network),
    )
    first, second = (model.predict_on_batch(images) for _ in range(2))
    assert np.abs(first - second).max() > 1e-3
    assert np.abs(first - special.softmax(logits, axis=1)).mean() < 0.1
    assert np.array_equal(trained_run.predict(images)["logits"], logits)


@pytest.mark.parametrize(
    "make_dropout",
    [
        lambda: keras.layers.Dropout(0.5, noise_shape=(None, 1, 8)),
        lambda: keras.layers.SpatialDropout1D(0.5),
    ],
    ids=["noise_shape", "spatial"],
)
def test_mc_dropout_follows_the_noise_shape_and_is_seeded(make_dropout):
    network = keras.Sequential([keras.Input((6, 8)), make_dropout(), keras.layers.Flatten()])
    inputs = np.ones((4, 6, 8), "float32")
    first, second = (make_mc_dropout_model(network).predict_on_batch(inputs) for _ in range(2))
    assert np.array_equal(first, second)
    assert np.ptp(first.reshape(4, 6, 8), axis=1).max() == 0
    assert np.ptp(first, axis=1).max() > 0
