import numpy as np
import pytest
from numpy.testing import assert_allclose
from skimage import data, transform

import keras_fanl
from keras_fanl_runtime.run_files import PRETRAINED_DIRECTORY

# The logits and the uncertainty for the top left corner of `data.immunohistochemistry()`
EXPECTED = {
    "pathmnist": ([-1.031, 0.25, -1.686, -1.904, 2.108, -1.864, -1.709, -1.765, -1.49], 0.9994),
    "pneumoniamnist": ([-1.151, 1.222], 0.0675),
}


@pytest.mark.every_backend
@pytest.mark.parametrize("name", EXPECTED)
def test_pretrained_model_has_pinned_outputs_and_refers_ood_images(name):
    run, (logits, uncertainty) = keras_fanl.load(name), EXPECTED[name]
    photographs = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    images = [
        data.immunohistochemistry()[:28, :28, : run.input_shape[-1]],
        *(transform.resize(photograph, run.input_shape) * 255 for photograph in photographs),
        *(np.full(run.input_shape, value) for value in (0, 128, 255)),
        np.random.default_rng(0).uniform(0, 255, run.input_shape),
    ]
    outputs = run.predict(np.array(images, "float32"))
    assert_allclose(outputs["logits"][0], logits, atol=2e-3)
    assert outputs["uncertainty"][0] == pytest.approx(uncertainty, abs=1e-3)
    assert set(outputs["reason"]) == {"unlike the training data"}
    assert outputs["probability"].max() < 0.85
    assert run.network.output_shape == (None, len(run.class_names))


def test_pretrained_models_are_under_10_megabytes():
    files = (path for path in PRETRAINED_DIRECTORY.rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < 10**7
