"""Convert image files to a model's input format, for both training and prediction."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from keras_fanl_runtime.compatibility import add_channel_axis, check_compatibility
from keras_fanl_runtime.decoding import FORMAT_1_RULE, DecodedImage, decode_file
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import LUMA, UINT8_RANGE, InputFormat, check_finite


def load_image(path: str, format: InputFormat) -> np.ndarray:
    """Read one file as a model's input.

    Args:
        path: An image file, or a directory of DICOM slices.
        format: The model's input format, which includes the reading rule.

    Returns:
        An array of shape `format.shape`, in `format.units`.

    Raises:
        InputError: If the file is unreadable or incompatible with `format`. The message starts
            with `path`.
    """
    with wrap_read_errors(path):
        return convert_to_format(decode_file(path, format.rule), format)


def convert_array(values: np.ndarray, format: InputFormat) -> np.ndarray:
    """Convert one image in `format.units` to the channel count and size of `format`.

    Raises:
        InputError: If its rank, channel count or value range is incompatible with `format`.
    """
    check_finite(values, "the image's values")
    return convert_to_format(DecodedImage(values, values, None), format)


@contextmanager
def wrap_read_errors(path: str) -> Iterator[None]:
    """Convert a decoder's exception to an `InputError` whose message starts with `path`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
    except Exception as error:  # Each decoder has its own types, and corrupt data raises any type.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"{path}: {cause}") from error


def convert_to_format(decoded: DecodedImage, format: InputFormat) -> np.ndarray:
    """Convert `decoded` to the units, channel count and size of `format`, and validate it.

    Under the current rule, the values depend only on `format.shape` and `format.units`, so they
    are the same before and after `format.fit_range`.
    """
    check_compatibility(decoded, format)
    values = add_channel_axis(decoded.values, len(format.shape))
    is_8_bit = decoded.max_value == 255 and values.dtype == np.uint8
    if format.units != "display" or decoded.max_value is None or is_8_bit:
        values = _convert_shape(values, format)
    elif format.rule == FORMAT_1_RULE:
        values = (values * (255 / decoded.max_value)).astype("float32")
        if format.seen_range == UINT8_RANGE:
            values = np.round(values).astype(np.uint8)
        values = _convert_shape(values, format)
    else:
        values = _convert_shape(values.astype("float32", copy=False), format)
        values = values * np.float32(255 / decoded.max_value)
    return format.validate_batch(values[None])[0]


def resize_image(values: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Resize with Pillow's antialiased bilinear filter, which does not overshoot.

    Args:
        values: Shape (*spatial, C).
        sizes: The output size of each spatial axis.

    Returns:
        `values` if it has that size. Otherwise an array of shape (*sizes, C): uint8 if `values`
        is uint8, and else float32.
    """
    if values.shape[:-1] == sizes:
        return values
    if values.dtype == np.uint8 and values.ndim == 3 and values.shape[-1] in (1, 3):
        return _resize_2d(values, sizes)
    resized = values.astype("float32", copy=False)
    for axis, size in enumerate(sizes):
        resized = np.moveaxis(resized, axis, 0)
        matrix = Image.fromarray(np.ascontiguousarray(resized.reshape(len(resized), -1)))
        matrix = matrix.resize((matrix.width, size), Image.Resampling.BILINEAR)
        resized = np.moveaxis(np.asarray(matrix).reshape(size, *resized.shape[1:]), 0, axis)
    return _restore_uint8(resized, values.dtype)


def _restore_uint8(values: np.ndarray, original_dtype: np.dtype) -> np.ndarray:
    return np.round(values).astype(np.uint8) if original_dtype == np.uint8 else values


def _convert_shape(values: np.ndarray, format: InputFormat) -> np.ndarray:
    sizes, channel_count = format.shape[:-1], format.shape[-1]
    if values.shape[-1] == 3 and channel_count == 1:
        values = _restore_uint8(values @ LUMA[:, None].astype("float32"), values.dtype)
    is_2d_grayscale = values.ndim == 3 and values.shape[-1] == 1
    if is_2d_grayscale and values.dtype != np.uint8 and format.rule != FORMAT_1_RULE:
        # One call is over twice as fast as one per axis, but rounds differently from format 1.
        values = _resize_2d(values.astype("float32", copy=False), sizes)
    else:
        values = resize_image(values, sizes)
    if values.shape[-1] == 1 and channel_count == 3:
        values = np.repeat(values, 3, axis=-1)
    return values


def _resize_2d(values: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Resize a uint8 grayscale or RGB image, or a float32 grayscale image."""
    image = Image.fromarray(values if values.shape[-1] == 3 else values[..., 0])
    image = image.resize((sizes[1], sizes[0]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))
