import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from keras_fanl.layers import Views
from keras_fanl_runtime import flips
from keras_fanl_runtime.arrays import LazyRows
from keras_fanl_runtime.flips import VIEWS, Flips, run_with_flips, trace_flips
from tests.helpers import draw_normal, to_numpy, to_tensor
from tests.simulation import make_outputs


def run_linear_model(images):
    """Return outputs that depend on the orientation. Very bright images are out of distribution."""
    pixels = np.reshape(images, (len(images), -1))
    logits = pixels @ draw_normal(pixels.shape[1], 3) / 4
    outputs = make_outputs(logits, np.where(pixels.mean(axis=1) > 5, 0.9, 0.01))
    return outputs | {"membership": 1 - outputs["uncertainty"]}


@pytest.mark.parametrize(
    ("shape", "view_count"),
    [((9, 1), 2), ((4, 5, 3), 2), ((4, 5, 1), 4), ((4, 4, 2), 8), ((2, 3, 4, 1), 8)],
)
def test_only_uncertain_images_are_averaged_over_allowed_views(shape, view_count, monkeypatch):
    monkeypatch.setattr(flips, "MAX_CHUNK_VALUES", 500)
    images = draw_normal(200, *shape, seed=1)
    images[:3] += 10
    first_pass = run_linear_model(images)
    rule = Flips.fit(first_pass["uncertainty"], view_count)
    outputs = run_with_flips(run_linear_model, LazyRows(images, np.arange(200)), rule)

    is_flipped = outputs["passes"] > 1
    assert not is_flipped[:3].any()
    assert outputs["passes"].mean() == pytest.approx(1.6, abs=0.05)
    assert (
        first_pass["uncertainty"][is_flipped].min()
        > first_pass["uncertainty"][3:][~is_flipped[3:]].max()
    )
    for name, values in first_pass.items():
        assert_array_equal(outputs[name][~is_flipped], values[~is_flipped])

    views = to_numpy(Views(view_count)(images[is_flipped]))
    logits = run_linear_model(views)["logits"].reshape(view_count, -1, 3)
    logits = logits[[0, *VIEWS[view_count]]].mean(axis=0)
    probabilities = special.softmax(logits, axis=1)
    assert_allclose(outputs["logits"][is_flipped], logits, atol=1e-5)
    assert_allclose(outputs["probabilities"][is_flipped], probabilities, atol=1e-5)
    expected = 1 - 0.99 * probabilities.max(axis=1)
    assert_allclose(outputs["uncertainty"][is_flipped], expected, atol=1e-5)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 1.0])
def test_traced_flips_equal_the_numpy_ones(threshold):
    def run_on_tensors(images):
        return keras.tree.map_structure(to_tensor, run_linear_model(to_numpy(images)))

    batch, rule = draw_normal(20, 4, 4, 1), Flips(8, threshold)
    actual = to_numpy(trace_flips(run_on_tensors, to_tensor(batch), rule, keras.ops))
    for name, expected in run_with_flips(run_linear_model, batch, rule).items():
        assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)


def test_model_is_not_called_again_without_uncertain_images():
    images = draw_normal(5, 4, 4, 1)
    outputs = run_with_flips(pytest.fail, images, Flips(8, 1.0), run_linear_model(images))
    assert outputs["passes"].tolist() == [1] * 5
