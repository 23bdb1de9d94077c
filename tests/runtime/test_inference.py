from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from keras_fanl_runtime import file_batches
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.inference import predict_inputs
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.spec import ClassifierSpec
from keras_fanl_runtime.tasks import Task
from tests.helpers import write_image

SHAPE = (6, 8, 3)


def draw_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def predict_pixels(inputs, shape=SHAPE):
    """Predict with a model that also returns its input, as `pixels`."""

    def run_model(images):
        logits = np.zeros((len(images), 2))
        return {"logits": logits, "probabilities": logits + 0.5, "pixels": images[:]}

    spec = ClassifierSpec(InputFormat(shape), Task.BINARY, ["a", "b"], None, {})
    return predict_inputs(inputs, spec, run_model)


def resize_with_pillow(image):
    return np.asarray(Image.fromarray(image).convert("RGB").resize((8, 6), Image.BILINEAR))


@given(st.integers(5, 40), st.integers(5, 40), st.sampled_from([(), (3,)]))
def test_arrays_of_any_size_are_resized_with_pillow(height, width, channels):
    images = draw_pixels(2, height, width, *channels)
    expected = np.stack([resize_with_pillow(image) for image in images])
    for inputs in images, list(images), map(Image.fromarray, images):
        assert_array_equal(predict_pixels(inputs)["pixels"], expected)
    assert_array_equal(predict_pixels(images[0])["pixels"], expected[:1])
    assert_allclose(predict_pixels(images.astype(float))["pixels"], expected, atol=1.01)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_paths_give_the_pixels_of_their_arrays_in_order(thread_count, monkeypatch):
    monkeypatch.setattr(file_batches, "MAX_BATCH_SIZE", 4)
    monkeypatch.setattr(file_batches, "_count_threads", lambda paths: thread_count)
    images = [draw_pixels(9 + index, 20, 3, seed=index) for index in range(11)]
    paths = [f"scans/{index:02}.png" for index in range(11)]
    for path, image in zip(paths, images, strict=True):
        write_image(path, image)
    expected = predict_pixels(images)
    for inputs in paths, np.array(paths), [Path(paths[0]), *images[1:]]:
        outputs = predict_pixels(inputs)
        assert outputs.keys() == expected.keys()
        assert_array_equal(outputs["pixels"], expected["pixels"])
    outputs = predict_pixels("scans")
    assert outputs["file"].tolist() == paths
    assert_array_equal(outputs["pixels"], expected["pixels"])


@pytest.mark.parametrize(
    ("input_shape", "shape", "count"),
    [
        ((6, 8, 1), (5, 6, 8), 5),
        ((6, 8, 1), (5, 9, 9, 3), 5),
        ((6, 8, 1), (6, 8), 1),
        ((4, 4, 1), (5, 4, 4), 5),
        ((6, 6, 6, 1), (2, 9, 9, 9), 2),
        ((6, 6, 6, 1), (9, 9, 9), 1),
        ((20, 12), (2, 50, 12), 2),
        ((20, 12), (50, 12), 1),
    ],
)
def test_batch_and_channel_axes_are_optional(input_shape, shape, count):
    assert predict_pixels(draw_pixels(*shape), input_shape)["pixels"].shape == (count, *input_shape)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "empty"),
        (np.zeros((0, *SHAPE)), "empty"),
        (None, "numbers"),
        ("absent.png", "absent.png: No such file"),
        (draw_pixels(2, 3, 9, 9), r"image 0: .* shape=\(3, 9, 9\)"),
        ([draw_pixels(9, 9, 3), draw_pixels(9, 9, 3) / 255], "image 1: .* raw pixel values"),
        (np.full((1, 9, 9, 3), np.nan), "NaN"),
    ],
)
def test_predict_rejects_invalid_inputs(inputs, message):
    with pytest.raises(InputError, match=message):
        predict_pixels(inputs)
