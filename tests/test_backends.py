"""Files and imports across backends. `backend_plugin.py` runs the other tests on each."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.helpers import BACKEND, run_python

SAVE_MODEL = """
import keras, keras_fanl, numpy as np
from keras_fanl import layers
x = inputs = keras.Input((12, 12, 3))
for layer_class in layers.SqueezeExcite, layers.CBAM, layers.ECA, layers.CoordinateAttention:
    x = layer_class()(x)
x = layers.FANL(normalize=True)(layers.ConvBlock(8, (1, 1), (2, 2))(x), guide=inputs)
model = keras.Model(inputs, keras.Sequential([layers.FANL(), keras.layers.Dense(4)])(x))
images = np.random.default_rng(0).random((8, 12, 12, 3), "float32")
for seed, weight in enumerate(model.non_trainable_weights):  # The moving statistics
    weight.assign(np.random.default_rng(seed).uniform(0.1, 0.5, weight.shape).astype("float32"))
model.save(f"{keras.backend.backend()}.keras")
np.savez(keras.backend.backend(), images=images, outputs=model.predict_on_batch(images))
"""
LOAD_MODELS = """
import keras, keras_fanl, numpy as np, sys
for source in sys.argv[1:]:
    expected = np.load(f"{source}.npz")
    outputs = keras.saving.load_model(f"{source}.keras").predict_on_batch(expected["images"])
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-5)
    print(source)
"""


def test_model_saved_on_any_backend_loads_on_the_other_two():
    for backend, code, sources in [
        ("tensorflow", SAVE_MODEL, []),
        ("jax", SAVE_MODEL, []),
        ("torch", SAVE_MODEL + LOAD_MODELS, ["tensorflow", "jax"]),
        ("jax", LOAD_MODELS, ["tensorflow", "torch"]),
    ]:
        assert run_python("-c", code, *sources, backend=backend).stdout.split() == sources
    if BACKEND != "tensorflow":
        run_python("-c", LOAD_MODELS, "jax", "torch", backend="tensorflow")
    for source in "jax", "torch":
        expected, model = np.load(f"{source}.npz"), keras.saving.load_model(f"{source}.keras")
        assert_allclose(model.predict_on_batch(expected["images"]), expected["outputs"], atol=1e-5)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_layers_import_without_the_train_extra(backend):
    absent = ["tensorflow", "tensorboard", "matplotlib", "sklearn", "PIL", "tqdm", "keras_tuner"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import keras, keras_fanl.layers
keras_fanl.insert_attention, keras_fanl.explain, keras_fanl.models.FANLCNN
print(keras_fanl.layers.FANL()(keras.ops.ones((1, 4, 4, 8))).shape[-1])
print(*(name for name in sys.modules if name.startswith("keras_fanl")))
"""
    channel_count, *imported = run_python("-c", code, backend=backend).stdout.split()
    assert channel_count == "8"
    assert not {"keras_fanl.datasets", "keras_fanl.report", "keras_fanl.training"} & set(imported)


def test_runtime_imports_no_framework():
    code = """
import importlib, pkgutil, sys, keras_fanl_runtime as package
for module in pkgutil.walk_packages(package.__path__, "keras_fanl_runtime."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    imported = set(run_python("-c", code).stdout.split())
    assert "keras_fanl_runtime.calibration" in imported
    assert not imported & {"keras", "keras_fanl", "tensorflow", "jax", "torch"}
