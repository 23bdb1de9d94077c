import copy
import io

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_fanl
from keras_fanl import InputError
from keras_fanl.callbacks import FANLTensorBoard
from keras_fanl.layers import FANL
from tests.helpers import draw_normal, run_python

NO_TENSORFLOW_SCRIPT = """
import sys
sys.modules["tensorflow"] = sys.modules["matplotlib"] = None  # Makes importing them fail.
import keras, keras_fanl, numpy as np
callback = keras_fanl.callbacks.FANLTensorBoard("logs", np.ones((2, 4, 2), "float32"))
callback.set_model(keras.Sequential([keras.Input((4, 2)), keras_fanl.layers.FANL(name="fanl")]))
callback.on_epoch_end(0)
callback.on_train_end()
"""


class SubclassedModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv = layers.Conv2D(16, 1)
        self.attention = FANL(reduction_ratio=1, normalize=True, name="fanl")
        self.pooling, self.head = layers.GlobalAveragePooling2D(), layers.Dense(1)

    def call(self, inputs):
        return self.head(self.pooling(self.attention(self.conv(inputs))))


def read_events():
    return EventAccumulator("logs").Reload()


def read_image(events, tag):
    return np.asarray(Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)))


def log_one_epoch(model, inputs, logs=None):
    model.run_eagerly = True
    callback = copy.deepcopy(FANLTensorBoard("logs", inputs))  # As KerasTuner does
    callback.set_model(model)
    callback.on_epoch_end(0, logs)
    callback.on_train_end()
    return read_events()


@pytest.mark.every_backend
def test_fit_logs_current_layer_state_of_subclassed_model_after_each_epoch():
    model, images, targets = SubclassedModel(), draw_normal(8, 5, 5, 3), draw_normal(8, 1)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    history = model.fit(
        images, targets, epochs=2, callbacks=[FANLTensorBoard("logs", images)], verbose=0
    )
    events, details = read_events(), keras_fanl.explain(model, images)["fanl"]
    expected = dict(zip(["alpha", "beta", "gamma"], details["fusion_weights"].mean(0), strict=True))
    expected |= {f"center{k + 1}": model.attention.centers.numpy()[k] for k in range(3)}
    expected |= {
        "sigma": details["sigma"].mean(),
        "pi": details["hesitation"].mean(),
        "channel_gate_std": details["channel_attention"].std(0).mean(),
        "spatial_gate_std": details["spatial_attention"].std(0).mean(),
    }
    assert set(events.Tags()["scalars"]) == {"loss/train", *(f"fanl/{name}" for name in expected)}
    for name, value in expected.items():
        first, last = events.Scalars(f"fanl/{name}")
        assert (first.step, last.step) == (1, 2)
        assert first.value != last.value, name
        assert last.value == pytest.approx(value, abs=1e-5), name
    assert_allclose([e.value for e in events.Scalars("loss/train")], history.history["loss"])

    first_map = details["spatial_attention"][0, ..., 0]
    first_tile = read_image(events, "fanl/spatial_attention")[9:96:19, 9:96:19]
    assert_allclose(first_tile / 255, (first_map - first_map.min()) / np.ptp(first_map), atol=0.01)
    gates = read_image(events, "fanl/channel_attention")[::24, ::24]
    assert_allclose(gates / 255, details["channel_attention"], atol=0.01)
    assert read_image(events, "inputs").shape == (96, 8 * 100 - 4, 3)


@pytest.mark.parametrize(
    ("shape", "data_format"),
    [((6, 4), "channels_last"), ((4, 5, 6), "channels_first"), ((3, 4, 5, 2), "channels_last")],
)
def test_callback_logs_every_gate_of_nested_layer_with_dict_inputs(shape, data_format):
    inputs = {"x": keras.Input(shape, name="x"), "guide": keras.Input(shape, name="guide")}
    outputs = FANL(data_format=data_format, name="fanl")(inputs["x"], guide=inputs["guide"])
    model = keras.Model(inputs, keras.Model(inputs, outputs, name="inner")(inputs))
    events = log_one_epoch(model, {"x": draw_normal(3, *shape), "guide": draw_normal(3, *shape)})
    for gate in "channel", "spatial", "guide":
        assert events.Scalars(f"inner/fanl/{gate}_gate_std")[0].value >= 0
        assert read_image(events, f"inner/fanl/{gate}_attention").ndim == 2


def test_callback_logs_each_call_of_shared_layer():
    inputs, layer = keras.Input((6, 4)), FANL(name="fanl")
    events = log_one_epoch(keras.Model(inputs, layer(layer(inputs))), draw_normal(3, 6, 4))
    assert {"fanl/pi", "fanl#2/pi"} <= set(events.Tags()["scalars"])


def test_callback_logs_only_scalar_metrics_for_model_without_fanl():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    logs = {"loss": 2.0, "val_loss": 3.0, "learning_rate": 0.5, "f1_score": np.ones(3)}
    events = log_one_epoch(model, draw_normal(3, 4), logs)
    actual = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    assert actual == {"loss/train": 2, "loss/val": 3, "learning_rate": 0.5}


@pytest.mark.parametrize("images", [None, [], np.ones((0, 4)), [np.ones((2, 4)), np.ones((3, 4))]])
def test_init_rejects_images_that_are_not_a_batch(images):
    with pytest.raises(InputError, match="`images`"):
        FANLTensorBoard("logs", images)


def test_callback_requires_neither_tensorflow_nor_matplotlib():
    run_python("-c", NO_TENSORFLOW_SCRIPT, backend="jax")
    assert read_events().Scalars("fanl/pi")
