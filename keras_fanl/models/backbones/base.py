"""The description of a backbone that every source provides."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_fanl_runtime.errors import InputError

STRIDE = 32  # Of most CNNs' last feature map
MIN_IMAGE_SIZE = 2 * STRIDE
MAX_ENLARGEMENT = 3.5

type ImageShape = tuple[int, int, int]


class DownloadError(InputError):
    """A backbone's files could not be downloaded."""


class Preprocessing(NamedTuple):
    """The input that a backbone expects: `(pixels - mean) / std`, for pixels in [0, 255].

    Attributes:
        mean: One value per channel, in the backbone's channel order.
        std: One value per channel, in the backbone's channel order.
        bgr: Whether the backbone's channel order is BGR.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


BUILT_IN = Preprocessing((0, 0, 0), (1, 1, 1))  # The model rescales its own input.
CAFFE = Preprocessing((103.939, 116.779, 123.68), (1, 1, 1), bgr=True)
INCEPTION = Preprocessing((127.5, 127.5, 127.5), (127.5, 127.5, 127.5))
IMAGENET = Preprocessing((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


class Backbone(NamedTuple):
    """A feature extractor whose name has been validated, and that is built on demand.

    Attributes:
        build_model: Returns a new Functional model for channels-last images of a given shape.
        preprocessing: The input that the model expects.
        min_size: The smallest height and width that the model accepts.
        patch_size: If set, images must be square and a multiple of this size.
        fixed_size: The only (height, width) that the model accepts, if it has one.
        channel_count: The number of input channels.
    """

    build_model: Callable[[ImageShape], keras.Model]
    preprocessing: Preprocessing
    min_size: int = MIN_IMAGE_SIZE
    patch_size: int | None = None
    fixed_size: tuple[int, int] | None = None
    channel_count: int = 3

    def fit_size(self, height: int, width: int, side: int | None = None) -> tuple[int, int]:
        """Return the (height, width) at which the model runs on images of a given size.

        Args:
            height: The height of the images.
            width: The width of the images.
            side: The side of a square with the preferred area. Images are enlarged by at most
                `MAX_ENLARGEMENT` to reach it. By default they keep their size where possible.
        """
        if self.fixed_size:
            return self.fixed_size
        own_side = math.sqrt(height * width)
        scale = min(side / own_side, MAX_ENLARGEMENT) if side else 1
        if self.patch_size:
            patch_count = round(max(own_side * scale, self.min_size) / self.patch_size)
            return (patch_count * self.patch_size,) * 2
        scale = max(scale, self.min_size / min(height, width))
        step = STRIDE if side else 1  # A strided convolution drops the remainder.
        sizes = (max(round(size * scale / step) * step, self.min_size) for size in (height, width))
        return next(sizes), next(sizes)
