import math

import pytest

from keras_fanl import InputError
from keras_fanl.models import FANLCNN, MatchedCNN
from tests.helpers import draw_normal, to_numpy


def count_trainable_parameters(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


@pytest.mark.parametrize(
    ("attention", "overhead"),
    [(None, 0), ("fanl", 75_800), ("se", 7_040), ("cbam", 7_530), ("eca", 19), ("ca", 13_016)],
)
def test_parameter_count_matches_paper(attention, overhead):
    assert count_trainable_parameters(FANLCNN((28, 28, 3), 9, attention)) == 692_361 + overhead


def test_matched_cnn_has_parameter_count_of_fanl_cnn():
    assert abs(count_trainable_parameters(MatchedCNN((28, 28, 3), 9)) - 768_161) < 50


@pytest.mark.parametrize(
    "shape", [(8, 8, 1), (224, 224, 3), (30, 200, 1), (64, 64, 64, 1), (999, 2)]
)
def test_last_block_has_at_most_four_positions_per_axis(shape):
    model = FANLCNN(shape, 2, widths=(4,) * 5)
    assert max(model.get_layer("block5").output.shape[1:-1]) <= 4
    assert to_numpy(model(draw_normal(1, *shape))).shape == (1, 2)


def test_fanl_cnn_rejects_unknown_attention():
    with pytest.raises(InputError, match="attention='senet'"):
        FANLCNN((28, 28, 3), 9, "senet")


def test_fanl_cnn_rejects_dynamic_input_shape():
    with pytest.raises(InputError, match="input_shape"):
        FANLCNN((None, None, 3), 9)
