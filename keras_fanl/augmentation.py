"""Augment batches of images, with label-preserving settings for each imaging modality.

`sample_parameters` draws the random parameters on the host, and `apply_augmentation` is a pure
function of them, so the result is independent of the backend and of the number of devices.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras import ops

from keras_fanl.backend import matmul_full_precision
from keras_fanl.types import Tensor
from keras_fanl_runtime.input_format import LUMA

# The optical density of hematoxylin, eosin and DAB in RGB (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
NOISE_ROW_COUNT = 256


@dataclass(frozen=True)
class Augmentation:
    """The maximum strength of each random transformation. A strength of 0.1 means ±10%.

    Attributes:
        mirror: Whether to flip horizontally.
        any_orientation: Whether to flip every axis and permute axes of equal size, which gives
            the 8 orientations of a square.
        rotation: The angle in degrees, in the plane of the last two spatial axes.
        zoom: The relative change of scale.
        shift: The translation, as a fraction of each axis.
        black_corners: Whether to use nearest-neighbor sampling and fill with zeros, as PyTorch
            does, instead of linear interpolation with edge padding.
        nearest: Whether to use nearest-neighbor sampling with edge padding. It takes half the time,
            and suits a model that reduces its input.
        stain: The relative change of each stain's optical density. RGB only.
        saturation: The relative change of saturation. RGB only.
        contrast: The relative scaling around the image's mean.
        brightness: The relative scaling around zero.
        sharpness: The weight of a blend with a 3×3 box blur. Negative draws sharpen.
        noise: The standard deviation of Gaussian noise, as a fraction of the pixel range.
    """

    mirror: bool = False
    any_orientation: bool = False
    rotation: float = 0.0
    zoom: float = 0.0
    shift: float = 0.0
    black_corners: bool = False
    stain: float = 0.0
    saturation: float = 0.0
    contrast: float = 0.0
    brightness: float = 0.0
    sharpness: float = 0.0
    noise: float = 0.0
    nearest: bool = False

    @property
    def has_warp(self) -> bool:
        """Whether images are rotated, zoomed or shifted."""
        return bool(self.rotation or self.zoom or self.shift)

    def count_views(self, input_shape: Sequence[int]) -> int:
        """Return the number of flips (1, 2, 4 or 8) that test-time augmentation may average."""
        *sizes, _ = input_shape
        if not self.any_orientation:
            return 2 if self.mirror else 1
        return 8 if len(sizes) == 2 and sizes[0] == sizes[1] else 2 ** len(sizes)


MODALITIES = {
    "none": Augmentation(),
    "generic": Augmentation(shift=0.07),
    "histology": Augmentation(
        any_orientation=True, stain=0.3, contrast=0.15, brightness=0.1, sharpness=0.5, noise=0.03
    ),
    "cytology": Augmentation(any_orientation=True, shift=0.07, contrast=0.1, brightness=0.05),
    "microscopy": Augmentation(any_orientation=True, contrast=0.1, brightness=0.1),
    "dermoscopy": Augmentation(any_orientation=True, zoom=0.1, contrast=0.1, brightness=0.1),
    "fundus": Augmentation(mirror=True, rotation=15, zoom=0.1, contrast=0.15, brightness=0.15),
    "oct": Augmentation(mirror=True, rotation=5, shift=0.07, contrast=0.1, brightness=0.1),
    "ultrasound": Augmentation(mirror=True, zoom=0.1, shift=0.07, contrast=0.15, brightness=0.15),
    "xray": Augmentation(
        rotation=10, zoom=0.3, shift=0.15, contrast=0.5, brightness=0.3, sharpness=0.7
    ),
    "endoscopy": Augmentation(
        any_orientation=True, zoom=0.15, saturation=0.15, contrast=0.2, brightness=0.2
    ),
    # No flips, because laterality identifies organs. No intensity changes: CT is calibrated.
    "ct": Augmentation(rotation=10, zoom=0.1, shift=0.07),
    "mri": Augmentation(rotation=10, zoom=0.1, shift=0.07, contrast=0.1, brightness=0.1),
    # A crop or mask of one finding, whose class does not depend on laterality.
    "lesion": Augmentation(any_orientation=True, shift=0.07),
}
# Changes of positioning, exposure and image processing, which every modality has.
COMMON_STRENGTHS = {"rotation": 10, "zoom": 0.15, "shift": 0.05, "sharpness": 0.5, "noise": 0.03}
INTENSITY_STRENGTHS = {"ct": 0.0, "lesion": 0.0, "generic": 0.1}  # Intensity may be the evidence.
DEFAULT_INTENSITY_STRENGTH = 0.2


def strengthen_augmentation(modality: str) -> Augmentation:
    """Return the augmentation of `modality`, raised to the strengths that few images require."""
    settings = MODALITIES[modality]
    if modality == "none":
        return settings
    intensity = INTENSITY_STRENGTHS.get(modality, DEFAULT_INTENSITY_STRENGTH)
    strengths = COMMON_STRENGTHS | {"contrast": intensity, "brightness": intensity}
    changes: dict[str, Any] = {k: max(v, getattr(settings, k)) for k, v in strengths.items()}
    return replace(settings, **changes)


def sample_parameters(
    settings: Augmentation, shape: Sequence[int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw the random parameters for one batch.

    Args:
        settings: The transformations and their strengths.
        shape: The batch's shape, (B, *spatial_shape, C).
        rng: The source of randomness.

    Returns:
        Float32 arrays with a leading axis of size B, for `apply_augmentation`.
    """
    batch_size, *sizes, channel_count = shape

    def draw_uniform(center: float, radius: float, *sample_shape: int) -> np.ndarray:
        return rng.uniform(center - radius, center + radius, (batch_size, *sample_shape))

    parameters = {}
    if settings.mirror or settings.any_orientation or settings.has_warp:
        matrix = _sample_orientations(settings, sizes, batch_size, rng)
        matrix = matrix * draw_uniform(1, settings.zoom, 1, 1)
        if len(sizes) > 1:
            angle = np.radians(draw_uniform(0, settings.rotation))
            rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            matrix[:, -2:] = np.moveaxis(rotation, -1, 0) @ matrix[:, -2:]
        translation = np.round(draw_uniform(0, settings.shift, len(sizes)) * sizes)
        offset = translation + (np.array(sizes) - 1) / 2
        parameters["geometry"] = np.concatenate([matrix, offset[..., None]], axis=-1)
    if settings.stain and channel_count == 3:
        stain_factors = draw_uniform(1, settings.stain, 1, 3)
        parameters["stain"] = (np.linalg.inv(STAINS) * stain_factors) @ STAINS
        parameters["stain_offset"] = draw_uniform(0, settings.stain / 4, 1, 3) @ STAINS
    if settings.saturation and channel_count == 3:
        factor = draw_uniform(1, settings.saturation, 1, 1)
        parameters["saturation"] = factor * np.eye(3) + (1 - factor) * LUMA[:, None]
    if settings.contrast or settings.brightness:
        parameters["contrast"] = draw_uniform(1, settings.contrast, 1, 1)
        parameters["brightness"] = draw_uniform(1, settings.brightness, 1, 1)
    if settings.sharpness:
        parameters["blur"] = draw_uniform(0, settings.sharpness, 1, 1)
    if settings.noise:  # Each row of pixels gets one row of a fixed table of Gaussian noise.
        parameters["noise"] = settings.noise * draw_uniform(0, 1, 1, 1) ** 3
        row_count = math.prod(sizes[:-1])
        parameters["noise_rows"] = rng.integers(NOISE_ROW_COUNT, size=(batch_size, row_count))
    return {key: value.astype("float32", copy=False) for key, value in parameters.items()}


def apply_augmentation(
    settings: Augmentation, images: Tensor, parameters: dict[str, Tensor]
) -> Tensor:
    """Augment one batch.

    Args:
        settings: The transformations and their strengths.
        images: A float tensor in [0, 1] with the static shape (B, *spatial_shape, C).
        parameters: The result of `sample_parameters` for the same `settings` and shape.

    Returns:
        A tensor in [0, 1] with the shape of `images`.
    """
    batch_size, *sizes, channel_count = images.shape
    pixel_count = math.prod(sizes)
    flat_shape = (batch_size, pixel_count, channel_count)
    x = ops.reshape(images, flat_shape)
    if "geometry" in parameters:
        x = _apply_affine_transform(settings, x, sizes, parameters["geometry"])
    if "blur" in parameters:
        blurred = ops.average_pool(ops.reshape(x, images.shape), 3, 1, "same", "channels_last")
        x = x + parameters["blur"] * (ops.reshape(blurred, flat_shape) - x)
    if "stain" in parameters:
        log_intensity = ops.log(ops.maximum(x, 1 / 255))
        x = ops.exp(ops.matmul(log_intensity, parameters["stain"]) + parameters["stain_offset"])
    if "saturation" in parameters:
        x = ops.matmul(x, parameters["saturation"])
    if "contrast" in parameters:
        channel_weights = LUMA if channel_count == 3 else np.full(channel_count, 1 / channel_count)
        weights = np.tile(channel_weights / pixel_count, pixel_count).astype("float32")[:, None]
        mean_luminance = ops.matmul(ops.reshape(x, (batch_size, -1)), weights)[..., None]
        gain = parameters["contrast"] * parameters["brightness"]
        x = x * gain + mean_luminance * (parameters["brightness"] - gain)
    if "noise" in parameters:
        table_shape = NOISE_ROW_COUNT, sizes[-1] * channel_count
        table = np.random.default_rng(0).standard_normal(table_shape, np.float32)
        rows = ops.take(table, ops.cast(parameters["noise_rows"], "int32"), axis=0)
        x = x + parameters["noise"] * ops.reshape(rows, flat_shape)
    return ops.reshape(ops.clip(x, 0.0, 1.0), images.shape)


def _sample_orientations(
    settings: Augmentation, sizes: list[int], batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw one signed permutation matrix per image."""
    rank = len(sizes)
    signs = rng.choice([-1.0, 1.0], (batch_size, rank, 1))
    if not settings.any_orientation:
        fixed_axis_count = rank - 1 if settings.mirror else rank
        signs[:, :fixed_axis_count] = 1
        return signs * np.eye(rank)
    permutations = [
        axes for axes in itertools.permutations(range(rank)) if [sizes[i] for i in axes] == sizes
    ]
    return signs * np.eye(rank)[rng.choice(permutations, batch_size)]


def _apply_affine_transform(
    settings: Augmentation, x: Tensor, sizes: list[int], geometry: Tensor
) -> Tensor:
    """Resample `x`, of shape (B, pixels, C), at the coordinates that `geometry` maps pixels to."""
    batch_size, pixel_count, channel_count = x.shape
    max_index = np.array(sizes, "float32")[:, None] - 1
    grid = np.indices(sizes).reshape(len(sizes), -1) - max_index / 2
    grid = ops.convert_to_tensor(np.vstack([grid, np.ones(pixel_count)]).astype("float32"))
    source = matmul_full_precision(geometry, grid)  # TF32 would round coordinates above 512.
    pixels = ops.reshape(x, (-1, channel_count))
    image_offsets = ops.convert_to_tensor(np.arange(batch_size)[:, None] * pixel_count, "int32")

    def gather_pixels(coordinates: Sequence[Tensor]) -> Tensor:
        indices = image_offsets
        for axis, coordinate in enumerate(coordinates):
            indices = indices + ops.cast(coordinate, "int32") * math.prod(sizes[axis + 1 :])
        return ops.take(pixels, indices, axis=0)

    def unstack_axes(points: Tensor) -> list[Tensor]:
        return list(ops.unstack(points, len(sizes), axis=1))

    clipped = ops.minimum(ops.maximum(source, 0.0), max_index) if settings.has_warp else source
    if settings.black_corners:
        in_bounds = ops.all(ops.abs(source - clipped) <= 0.5, axis=1)
        nearest = gather_pixels(unstack_axes(clipped + 0.5))
        return nearest * ops.cast(in_bounds[..., None], "float32")
    if settings.nearest or not (settings.rotation or settings.zoom):  # Nothing to interpolate
        return gather_pixels(unstack_axes(clipped + 0.5))

    # Multilinear interpolation: gather the 2**rank corners, then interpolate axis by axis.
    lower = ops.floor(clipped)
    bounds = zip(unstack_axes(lower), unstack_axes(ops.minimum(lower + 1, max_index)), strict=True)
    values = [gather_pixels(corner) for corner in itertools.product(*bounds)]
    for fraction in reversed(unstack_axes(clipped - lower)):
        pairs = itertools.batched(values, 2, strict=True)
        values = [start + (end - start) * fraction[..., None] for start, end in pairs]
    return values[0]
