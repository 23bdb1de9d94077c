"""Reductions and resizing that ignore the masked positions of channels-last feature maps.

A mask is a boolean tensor of shape (B, *spatial, 1) that is `True` at valid positions, or `None`
if all positions are valid. The feature maps are zero at masked positions.
"""

from keras import ops

from keras_fanl.layers._ops import get_spatial_axes, reduce_max, reduce_mean
from keras_fanl.types import Tensor
from keras_fanl_runtime.errors import InputError

LOWEST_VALUE = -1e30  # Finite, so that arithmetic on it gives no NaN


def broadcast_mask(mask: Tensor, features: Tensor) -> Tensor:
    """Convert a Keras mask, which may omit trailing spatial axes, to shape (B, *spatial, 1)."""
    expected_shape, missing_rank = features.shape[:-1], len(features.shape) - len(mask.shape)
    if missing_rank < 1 or any(
        isinstance(size, int) and isinstance(expected, int) and size not in (1, expected)
        for size, expected in zip(mask.shape, expected_shape, strict=False)
    ):
        raise InputError(
            f"A mask must have its feature map's batch and spatial sizes, {tuple(expected_shape)}. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )
    mask = ops.reshape(ops.cast(mask, "bool"), (*ops.shape(mask), *[1] * missing_rank))
    return ops.broadcast_to(mask, (*ops.shape(features)[:-1], 1))


def compute_masked_mean(x: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> Tensor:
    """Return the mean of the valid positions along `axes`, or 0 if there is none."""
    if mask is None:
        return reduce_mean(x, axes)
    valid_count = ops.sum(ops.cast(mask, x.dtype), axes)
    return ops.sum(x, axes) * ops.reciprocal(ops.maximum(valid_count, 1))


def compute_masked_max(
    x: Tensor, axes: tuple[int, ...], mask: Tensor | None, training: bool | None
) -> Tensor:
    """Return the maximum of the valid positions along `axes`, or 0 if there is none."""
    if mask is None:
        return reduce_max(x, axes, training)
    maximum = reduce_max(ops.where(mask, x, LOWEST_VALUE), axes, training)
    return ops.where(ops.any(mask, axes), maximum, 0)


def resize_masked_map(values: Tensor, source_mask: Tensor, target_mask: Tensor) -> Tensor:
    """Resize each sample's valid region linearly to its valid region in `target_mask`.

    At valid positions, the result equals that of `resize_map` on the unpadded sample.

    Args:
        values: A map of shape (B, *source_spatial).
        source_mask: The mask of `values`, of shape (B, *source_spatial, 1).
        target_mask: A mask of shape (B, *target_spatial, 1).

    Returns:
        A map of shape (B, *target_spatial).
    """
    spatial_axes = get_spatial_axes(target_mask)
    for axis in spatial_axes:
        other_axes = tuple(other for other in spatial_axes if other != axis)
        is_source, is_target = (
            (ops.any(mask, other_axes, keepdims=True) if other_axes else mask)[..., 0]
            for mask in (source_mask, target_mask)
        )
        lower, upper, weight = _compute_interpolation(is_source, is_target, axis, values.dtype)
        lower_values = ops.take_along_axis(values, lower, axis)
        values = lower_values + weight * (ops.take_along_axis(values, upper, axis) - lower_values)
    return values


def _compute_interpolation(
    is_source: Tensor, is_target: Tensor, axis: int, dtype: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target position's two source indices along `axis`, and the second's weight."""
    source_size, target_size = (
        ops.maximum(ops.sum(ops.cast(is_valid, dtype), axis, keepdims=True), 1)
        for is_valid in (is_source, is_target)
    )
    # Positions are counted among the valid ones, with half-pixel centres.
    target_position = ops.cumsum(ops.cast(is_target, dtype), axis) - 0.5
    position = ops.maximum(target_position * (source_size / target_size) - 0.5, 0)
    lower, upper = ops.floor(position), ops.minimum(ops.ceil(position), source_size - 1)

    indices = ops.cumsum(ops.ones_like(is_source, "int32"), axis)
    valid_indices = ops.argsort(
        ops.where(is_source, indices, indices + ops.shape(indices)[axis]), axis
    )
    return (
        ops.take_along_axis(valid_indices, ops.cast(lower, "int32"), axis),
        ops.take_along_axis(valid_indices, ops.cast(upper, "int32"), axis),
        position - lower,
    )
