"""Render gates and inputs as uint8 images for TensorBoard, without a plotting library."""

from typing import Any

import numpy as np

MAX_TILE_COUNT = 8
MAX_ROW_COUNT = 64
TILE_SIZE = 96
MATRIX_SHAPE = (192, 384)
GAP_WIDTH = 4


def render_matrix(values: np.ndarray) -> np.ndarray:
    """Render `values` of shape (N, columns) in [0, 1] in grayscale, with one row per sample."""
    values = values[:MAX_ROW_COUNT]
    width = max(MATRIX_SHAPE[1], values.shape[1])
    return _convert_to_uint8(_resize_nearest(values, MATRIX_SHAPE[0], width))


def render_maps(maps: np.ndarray) -> np.ndarray:
    """Render the first of `maps`, (N, *spatial_shape), each scaled to its own range.

    Sequences become rows. Images, and the central slice of volumes, become tiles.
    """
    if maps.ndim == 2:
        return render_matrix(_normalize_samples(maps))
    if maps.ndim == 4:
        maps = maps[:, maps.shape[1] // 2]
    return _render_tiles(maps)


def render_inputs(inputs: Any) -> np.ndarray | None:
    """Render the first of `inputs` as tiles, or return `None` unless they are 2D images."""
    if not isinstance(inputs, np.ndarray) or inputs.ndim != 4:
        return None
    if inputs.shape[-1] not in (1, 3):
        inputs = np.moveaxis(inputs, 1, -1)
    if inputs.shape[-1] == 1:
        return _render_tiles(inputs[..., 0])
    return _render_tiles(inputs) if inputs.shape[-1] == 3 else None


def _render_tiles(images: np.ndarray) -> np.ndarray:
    scale = TILE_SIZE / max(images.shape[1:3])
    height, width = (max(round(size * scale), 1) for size in images.shape[1:3])
    gap = np.ones((height, GAP_WIDTH, *images.shape[3:]))
    tiles = []
    for image in _normalize_samples(images[:MAX_TILE_COUNT]):
        tiles += [_resize_nearest(image, height, width), gap]
    return _convert_to_uint8(np.concatenate(tiles[:-1], axis=1))


def _normalize_samples(batch: np.ndarray) -> np.ndarray:
    """Scale each sample to [0, 1]. A constant sample becomes 0.5."""
    batch, axes = batch.astype("float64"), tuple(range(1, batch.ndim))
    low, high = batch.min(axes, keepdims=True), batch.max(axes, keepdims=True)
    return np.divide(batch - low, high - low, out=np.full(batch.shape, 0.5), where=high > low)


def _resize_nearest(image: np.ndarray, height: int, width: int) -> np.ndarray:
    rows = np.arange(height) * image.shape[0] // height
    columns = np.arange(width) * image.shape[1] // width
    return image[rows[:, None], columns]


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.nan_to_num(values)).astype(np.uint8)
