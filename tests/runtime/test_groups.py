from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.decisions import decide_outputs
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.groups import aggregate_groups
from keras_fanl_runtime.tasks import Task
from tests.simulation import make_outputs

CLASS_NAMES = ["a", "b", "c"]
CALIBRATION = Calibration("site", 100, 1.5, None, 0.2, None, 0.95, 0.1, 0.01)
SETTINGS = Task.MULTI_CLASS, CLASS_NAMES, CALIBRATION


def predict_logits(logits, hesitation=0.0):
    hesitation = np.broadcast_to(hesitation, len(logits))
    outputs = make_outputs(np.array(logits, float), hesitation)
    outputs["support"] = outputs["support"] * (1 - hesitation[:, None])
    return decide_outputs(outputs, *SETTINGS)


def predict_randomly(count, seed):
    rng = np.random.default_rng(seed)
    return predict_logits(rng.normal(0, 3, (count, 3)), rng.random(count) ** 8)


def test_group_of_one_image_has_the_outputs_of_that_image():
    outputs = predict_randomly(50, 0)
    grouped = aggregate_groups(outputs, range(50), *SETTINGS)
    for name, expected in outputs.items():
        if expected.dtype.kind == "f":
            assert_allclose(grouped[name], expected, rtol=1e-5, err_msg=name)
        else:
            assert_array_equal(grouped[name], expected, name)


@given(st.lists(st.sampled_from("xyzw"), min_size=1, max_size=20), st.integers(0, 99))
def test_group_has_the_mean_probabilities_and_support(groups, seed):
    outputs = predict_randomly(len(groups), seed)
    grouped = aggregate_groups(outputs, groups, *SETTINGS)
    assert grouped["group"].tolist() == list(dict.fromkeys(groups))
    for index, group in enumerate(grouped["group"]):
        is_member = np.array(groups) == group
        probabilities = outputs["probabilities"][is_member].mean(axis=0)
        label = probabilities.argmax()
        assert_allclose(grouped["probabilities"][index], probabilities, rtol=1e-5)
        assert grouped["label"][index] == CLASS_NAMES[label]
        support = outputs["support"][is_member].sum(axis=0)
        hesitation = np.median(outputs["hesitation"][is_member])
        uncertainty = 1 - (1 - hesitation) * support[label] / support.sum()
        assert grouped["uncertainty"][index] == pytest.approx(uncertainty, abs=1e-6)
        assert grouped["image_count"][index] == is_member.sum()
        assert grouped["first_index"][index] == groups.index(group)


def test_group_is_referred_if_its_accepted_images_disagree():
    outputs = predict_logits([[9, 0, 0], [9, 0, 0], [0, 0, 9], [9, 0, 0], [8, 0, 0]])
    grouped = aggregate_groups(outputs, [1, 1, 1, 2, 2], *SETTINGS)
    assert not outputs["refer"].any()
    assert grouped["refer"].tolist() == [True, False]
    assert grouped["reason"].tolist() == ["ambiguous between a and c", ""]


def test_group_is_referred_only_if_half_of_its_images_are_atypical():
    outputs = predict_logits([[9, 0, 0]] * 5, np.array([1, 0, 0, 1, 0]))
    calibration = replace(CALIBRATION, max_hesitation=1e-6)
    grouped = aggregate_groups(outputs, "xxxyy", Task.MULTI_CLASS, CLASS_NAMES, calibration)
    assert grouped["reason"].tolist() == ["", "unlike the training data"]


def test_multi_label_group_has_the_findings_of_all_its_images():
    logits = np.array([[3.0, -3, -3], [-3, 2, -3], [-3, -3, -3]])
    settings = Task.MULTI_LABEL, CLASS_NAMES, None
    outputs = decide_outputs({"logits": logits, "probabilities": special.expit(logits)}, *settings)
    assert aggregate_groups(outputs, "xxy", *settings)["label"].tolist() == ["a; b", ""]


def test_aggregate_groups_rejects_another_length():
    with pytest.raises(InputError, match="each of 3 images"):
        aggregate_groups(predict_randomly(3, 0), [1, 2], *SETTINGS)
