"""The benchmark cases for keras-fanl. They time the code that users run."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from synthetic_data import make_samples, make_temporary_directory
from worker import Timer, make_timer, read_clock

import keras_fanl
from keras_fanl.augmentation import Augmentation
from keras_fanl.backend import skip_graph_optimization
from keras_fanl.benchmarking.costs import count_multiply_adds
from keras_fanl.training import RECIPES, Recipe
from keras_fanl.training.distribution import ONE_DEVICE
from keras_fanl.training.objective import compile_network
from keras_fanl.training.recipes import resolve_plan
from keras_fanl.training.residency import should_keep_on_device
from keras_fanl.training.sampler import BatchSampler


def make_layer_timer(shape: list[int], compiled: bool = False) -> Timer:
    """Time one layer's forward and backward pass. A PReLU forces the input's gradient."""
    prelu = keras.layers.PReLU(shared_axes=list(range(1, len(shape))))
    layer = keras_fanl.layers.FANL(normalize=True)
    model = keras.Sequential([keras.Input(shape[1:]), prelu, layer])
    optimizer, jit_compile = keras.optimizers.SGD(1e-6), compiled or "auto"
    model.compile(optimizer, lambda _, y: keras.ops.mean(y), jit_compile=jit_compile)
    batch = np.random.default_rng(0).random(shape, np.float32), np.zeros(shape[0], np.float32)
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)  # As in the reference
    return _make_fit_timer(model, lambda: (batch for _ in itertools.count()), 10)


def make_step_timer(batch_size: int, attention: bool = True, precision: str = "float32") -> Timer:
    """Time a training step with AdamW and no augmentation, as in the reference implementation."""
    recipe = Recipe(batch_size=batch_size, muon=False, augmentation=Augmentation())
    network = _build_network((28, 28, 3), attention, precision)
    return _make_training_timer(network, recipe, 16 * batch_size, max(1280 // batch_size, 8))


def make_epoch_timer(image_count: int, recipe: str) -> Timer:
    """Time an epoch with the input pipeline and augmentation, at PathMNIST's batch size."""
    resolved_recipe = replace(RECIPES[recipe], batch_size=RECIPES[recipe].batch_size or 256)
    step_count = image_count // resolved_recipe.batch_size
    network = _build_network((28, 28, 3), normalize=resolved_recipe.normalize_fanl)
    measure_step = _make_training_timer(network, resolved_recipe, image_count, step_count)
    return lambda: measure_step() * step_count


def make_size_timer(shape: tuple[int, ...]) -> tuple[Timer, int]:
    """Return a timer for the default recipe's step, and the multiply-adds for one image."""
    network, recipe = _build_network(shape[1:]), Recipe(batch_size=shape[0])
    timer = _make_training_timer(network, replace(recipe, augmentation=Augmentation()), 64, 3)
    timer = skip_graph_optimization()(timer)  # As in a short run. It halves the sweep's time.
    return timer, count_multiply_adds(network, keras.Input(batch_shape=(1, *shape[1:])))


def make_predict_timer(batch_size: int, onnx: bool = False, uncertainty_head: bool = True) -> Timer:
    """Time inference with the pretrained PathMNIST model, in Keras or in ONNX Runtime."""
    run, images = keras_fanl.load("pathmnist"), make_samples(batch_size)[0]
    if not onnx:
        return make_timer(lambda: run.predict(images))
    import onnxruntime
    from onnx import utils

    path = str(keras_fanl.export(run, "onnx", make_temporary_directory() / "model.onnx"))
    if not uncertainty_head:
        full_model_path, path = path, f"{path}.logits.onnx"
        utils.extract_model(full_model_path, path, ["images"], ["logits"])
    session, inputs = onnxruntime.InferenceSession(path), {"images": images.astype("float32")}
    return make_timer(lambda: session.run(None, inputs))


def _build_network(
    shape: tuple[int, ...],
    attention: bool = True,
    precision: str = "float32",
    normalize: bool = True,
) -> keras.Model:
    arguments = {"normalize": normalize} if attention else {"attention": None}
    return keras_fanl.models.FANLCNN(shape, 9, dtype=precision, **arguments)


def _make_training_timer(
    network: keras.Model, recipe: Recipe, image_count: int, call_count: int
) -> Timer:
    """Time a step with the input pipeline, the optimizer and the settings that `train` uses."""
    dataset = keras_fanl.datasets.from_arrays(make_samples(image_count, network.input_shape[1:]))
    shape = dataset.split("train").images.shape
    plan = resolve_plan(replace(recipe, epochs=10**5), shape, "histology")
    is_resident = should_keep_on_device(dataset, ONE_DEVICE)
    model = compile_network(network, dataset, plan, resident=is_resident)
    sampler = BatchSampler(dataset, plan, 0, indices_only=is_resident)
    return _make_fit_timer(model, sampler.to_fit_input, call_count)


def _make_fit_timer(model: keras.Model, make_batches: Callable[[], Any], call_count: int) -> Timer:
    """Time a step inside `fit`, over `call_count` calls of its function after the first."""
    timestamps, steps_per_call = [], model.steps_per_execution

    def record_timestamp(last_step: int, logs: dict) -> None:
        if last_step // steps_per_call in (0, call_count):
            float(logs["loss"])  # Blocks until the step has finished.
            timestamps.append(read_clock())

    def measure_seconds() -> float:
        model.fit(
            make_batches(),
            steps_per_epoch=(call_count + 1) * steps_per_call,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=record_timestamp)],
            shuffle=False,
            verbose=0,
        )
        return (timestamps[-1] - timestamps[-2]) / (call_count * steps_per_call)

    return measure_seconds
