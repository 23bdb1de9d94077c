import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import keras_fanl
from keras_fanl import InputError
from keras_fanl.layers import FANL, Pool, Views
from keras_fanl.uncertainty.probing import build_extractor, get_stage_widths
from keras_fanl_runtime.hesitation import OOD_HESITATION
from tests.helpers import draw_normal, make_split, to_numpy

TRAIN, VAL, TEST = make_split(500, 0), make_split(200, 1), make_split(1000, 2)
OOD_IMAGES = np.random.default_rng(0).integers(256, size=(100, 12, 12, 3), dtype=np.uint8)


def make_convolutional_stack():
    inner = keras.Sequential([layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D()])
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3, activation="softmax")]
    return [inner, *head], "sparse_categorical_crossentropy", 3


def make_binary_stack():
    hidden = [layers.Flatten(), layers.Dense(16, activation="relu")]
    return [*hidden, layers.Dense(1, activation="sigmoid")], "binary_crossentropy", 2


@pytest.mark.every_backend
def test_head_detects_errors_and_ood_images(trained_run):
    outputs = trained_run.predict(TEST[0])
    triple = [outputs[key] for key in ("membership", "non_membership", "hesitation")]
    assert_allclose(sum(triple), 1, atol=1e-5)
    assert_allclose(outputs["probabilities"].sum(1), 1, atol=1e-5)
    assert_allclose(outputs["uncertainty"], sum(triple[1:]), atol=1e-6)
    assert np.array_equal(outputs["probabilities"].argmax(1), outputs["logits"].argmax(1))
    assert roc_auc_score(outputs["logits"].argmax(1) != TEST[1], outputs["uncertainty"]) > 0.75
    assert 0.03 < outputs["refer"].mean() < 0.2

    blank = np.arange(0, 256, 51, dtype=np.uint8)[:, None, None, None] * np.ones(
        (12, 12, 3), "uint8"
    )
    outputs = trained_run.predict(np.concatenate([OOD_IMAGES, blank]))
    assert set(outputs["reason"]) == {"unlike the training data"}
    assert outputs["probability"].max() < 0.5


@pytest.mark.parametrize(
    "make_stack",
    [make_convolutional_stack, pytest.param(make_binary_stack, marks=pytest.mark.every_backend)],
)
def test_fit_verdict_supports_models_without_fanl(make_stack):
    stack, loss, class_count = make_stack()
    train, val, test = ((x, np.minimum(y, class_count - 1)) for x, y in (TRAIN, VAL, TEST))
    model = keras.Sequential([keras.Input((12, 12, 3)), layers.Rescaling(1 / 64, -2), *stack])
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.fit(*train, epochs=3, verbose=0)
    probabilities = model.predict_on_batch(test[0])

    keras_fanl.fit_verdict(model, train, val).save("classifier.keras")
    outputs = keras.saving.load_model("classifier.keras").predict_on_batch(test[0])
    predicted = probabilities.argmax(1) if class_count > 2 else probabilities[:, 0] > 0.5
    assert np.array_equal(outputs["probabilities"].argmax(1), predicted)
    assert roc_auc_score(predicted != test[1], outputs["uncertainty"]) > 0.7
    assert np.array_equal(model.predict_on_batch(test[0]), probabilities)


def make_linear_model(output_count, shape=(12, 12, 3)):
    return keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(output_count)])


@pytest.mark.every_backend
@pytest.mark.usefixtures("eager_execution")
def test_fit_verdict_supports_multi_label_data():
    train, val = ((x, 1 - np.eye(3, dtype=int)[y]) for x, y in (TRAIN, VAL))
    keras_fanl.fit_verdict(make_linear_model(3), train, val).save("classifier.keras")
    classifier = keras.saving.load_model("classifier.keras")
    outputs = classifier.predict_on_batch(np.concatenate([VAL[0][:50], OOD_IMAGES[:50]]))
    assert outputs["hesitation"][:50].max() < 0.01 < 0.99 < outputs["hesitation"][50:].min()
    assert_allclose(outputs["probabilities"][50:], 0.5, atol=0.01)
    with pytest.raises(InputError, match="each of the 3 findings"):
        keras_fanl.fit_verdict(make_linear_model(2), train, val)


@pytest.mark.usefixtures("eager_execution")
@pytest.mark.parametrize("train_count", [2, 5, 300])
def test_fit_verdict_accepts_one_validation_image_and_missing_classes(train_count):
    images = TRAIN[0][..., 0]  # Without a channel axis
    train, val = (images[:train_count], np.arange(train_count) % 2), (images[-1:], np.ones(1, int))
    classifier = keras_fanl.fit_verdict(make_linear_model(4, (12, 12)), train, val)
    outputs = classifier.predict_on_batch(images[300:400])
    assert all(np.isfinite(values).all() for values in outputs.values())
    assert train_count < 300 or np.mean(outputs["hesitation"] > OOD_HESITATION) < 0.1


def test_extractor_prefers_declared_descriptors_and_averages_views():
    inputs = keras.Input((12, 12, 3))
    x = layers.Activation("hard_tanh", name="unit_range")(Views(2)(inputs))
    stages = [layers.GlobalAveragePooling2D()(y) for y in (x, FANL()(layers.Conv2D(5, 1)(x)))]
    descriptors = layers.Concatenate(name="descriptors")(stages)
    extractor = build_extractor(keras.Model(inputs, Pool(2)([layers.Dense(2)(descriptors)])))
    assert get_stage_widths(extractor) == [3, 5]
    images = draw_normal(4, 12, 12, 3)
    _, descriptors, statistics = to_numpy(extractor(images))
    expected = images.clip(-1, 1).mean(axis=(1, 2))
    assert_allclose(descriptors[:, :3], expected, atol=1e-6)
    assert_allclose(statistics[:, 3:], expected, atol=1e-6)


def test_fit_verdict_keeps_logits_that_happen_to_lie_in_the_unit_interval():
    output = layers.Dense(1, kernel_initializer=keras.initializers.Constant(1e-3))
    model = keras.Sequential([keras.Input((12, 12, 3)), layers.GlobalAveragePooling2D(), output])
    train, val = ((x, y > 0) for x, y in (TRAIN, VAL))
    logits = keras_fanl.fit_verdict(model, train, val).predict_on_batch(val[0])["logits"]
    assert_allclose(logits[:, 1:], model.predict_on_batch(val[0]), atol=1e-6)


def test_fit_verdict_requires_from_logits_when_the_output_is_ambiguous():
    inputs = keras.Input((12, 12, 3))
    features = layers.GlobalAveragePooling2D()(inputs) / 255
    model = keras.Model(inputs, layers.Average()([layers.Dense(3, "softmax")(features)] * 2))
    with pytest.raises(InputError, match="from_logits"):
        keras_fanl.fit_verdict(model, TRAIN, VAL)
    classifier = keras_fanl.fit_verdict(model, TRAIN, VAL, from_logits=False)
    logits = classifier.predict_on_batch(VAL[0])["logits"]
    assert_allclose(np.exp(logits), model.predict_on_batch(VAL[0]), atol=1e-6)
    with pytest.raises(InputError, match=r"requires outputs in \[0, 1\]"):
        keras_fanl.fit_verdict(keras.Model(inputs, features * 255), TRAIN, VAL, from_logits=False)
