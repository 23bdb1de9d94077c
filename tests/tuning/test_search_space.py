import keras_tuner
import pytest

from keras_fanl import InputError
from keras_fanl.layers import FANL
from keras_fanl.tuning import declare_hyperparameters


def test_default_values_equal_layer_defaults():
    arguments = declare_hyperparameters(keras_tuner.HyperParameters())
    assert FANL(name="fanl", **arguments).get_config() == FANL(name="fanl").get_config()


def test_grid_search_visits_every_combination():
    visited = []

    class RecordingTuner(keras_tuner.GridSearch):
        def run_trial(self, trial, **_):
            space = {"max_clusters": 3, "reduction_ratios": (8, 16)}
            layer = FANL(**declare_hyperparameters(trial.hyperparameters, **space))
            visited.append((layer.num_clusters, layer.reduction_ratio))
            return 0.0

    hp = keras_tuner.HyperParameters()
    declare_hyperparameters(hp, max_clusters=3, reduction_ratios=(8, 16))
    RecordingTuner(hyperparameters=hp).search(verbose=0)
    assert set(visited) == {(2, 8), (2, 16), (3, 8), (3, 16)}


def test_prefix_separates_the_values_of_layers():
    hp = keras_tuner.HyperParameters()
    hp.Fixed("deep_num_clusters", 5)
    assert declare_hyperparameters(hp, "deep_")["num_clusters"] == 5
    assert declare_hyperparameters(hp, "early_")["num_clusters"] == 3


@pytest.mark.parametrize(
    ("name", "value"), [("max_clusters", 1), ("reduction_ratios", ()), ("reduction_ratios", (4, 0))]
)
def test_invalid_search_space_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        declare_hyperparameters(keras_tuner.HyperParameters(), **{name: value})
