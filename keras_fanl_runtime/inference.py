"""The path from files or arrays to decisions, which `Run.predict` and `Predictor` share."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_fanl_runtime.arrays import Images, LazyRows
from keras_fanl_runtime.compatibility import MAX_CHANNELS
from keras_fanl_runtime.decisions import predict_images
from keras_fanl_runtime.decoding.raster import convert_pillow_image
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.file_batches import get_batch_size, iter_file_batches
from keras_fanl_runtime.flips import ModelFunction
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.listing.inputs import list_inputs
from keras_fanl_runtime.loading import (
    convert_array,
    convert_to_format,
    load_image,
    wrap_read_errors,
)
from keras_fanl_runtime.spec import ClassifierSpec

type Sample = np.ndarray | Image.Image | str | os.PathLike[str]
type Inputs = Sample | Iterable[Sample]


def predict_inputs(
    inputs: Inputs, spec: ClassifierSpec, run_model: ModelFunction
) -> dict[str, np.ndarray]:
    """Implement `Run.predict` for `run_model`, which maps a batch to the model's outputs."""
    samples, files = _split_samples(inputs, spec.format.shape), None
    if isinstance(samples, list) and all(map(_is_path, samples)):
        given = list(map(os.fspath, samples))
        samples = list_inputs(given, volumes=len(spec.format.shape) == 4).paths
        files = None if samples == given else np.array(samples, object)
    if not len(samples):
        raise InputError("the images are empty. Received: 0 images")
    outputs = concatenate_outputs(
        [
            predict_images(run_model, images, spec.task, spec.class_names, spec.calibration)
            for images in _iter_batches(samples, spec.format)
        ]
    )
    return outputs if files is None else {"file": files, **outputs}


def concatenate_outputs(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Join the outputs for consecutive batches."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _is_path(sample: Any) -> bool:
    return isinstance(sample, str | os.PathLike)


def _split_samples(inputs: Any, input_shape: tuple[int, ...]) -> Images | list[Any]:
    """Return `inputs` as a list of samples, or as an array with one in each row."""
    if _is_path(inputs) or isinstance(inputs, Image.Image):
        return [inputs]
    if isinstance(inputs, LazyRows):
        return inputs
    if isinstance(inputs, Iterable) and not hasattr(inputs, "__array__"):
        return list(inputs)
    array, rank = np.asarray(inputs), len(input_shape)
    if array.dtype.kind in "OU" and array.ndim == 1:
        return array.tolist()
    if array.shape[1:] == input_shape[:-1] and input_shape[-1] == 1:
        return array
    # With `rank` axes, the array is one image, or else a batch without a channel axis.
    has_channels = array.ndim == rank and array.shape[-1] <= max(MAX_CHANNELS, input_shape[-1])
    return array[None] if array.ndim < rank or has_channels else array


def _iter_batches(samples: Images | list[Any], input_format: InputFormat) -> Iterator[Images]:
    """Yield consecutive, validated batches of shape (N, *input_format.shape)."""
    if not isinstance(samples, list):
        if input_format.shape in (samples.shape[1:], (*samples.shape[1:], 1)):
            yield input_format.validate_batch(samples)
            return
    elif all(map(_is_path, samples)):
        for batch in iter_file_batches(samples, input_format):
            if batch.errors:
                raise batch.errors[0][1]
            yield np.stack(batch.images)
        return
    for indices in itertools.batched(
        range(len(samples)), get_batch_size(input_format), strict=False
    ):
        yield np.stack([_convert_sample(samples[index], index, input_format) for index in indices])


def _convert_sample(sample: Any, index: int, input_format: InputFormat) -> np.ndarray:
    if _is_path(sample):
        return load_image(os.fspath(sample), input_format)
    with wrap_read_errors(f"image {index}"):
        if isinstance(sample, Image.Image):
            return convert_to_format(
                convert_pillow_image(sample.copy(), input_format.rule), input_format
            )
        return convert_array(np.asarray(sample), input_format)
