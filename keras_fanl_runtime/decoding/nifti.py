"""Read NIfTI volumes with nibabel."""

import math
from typing import Any

import numpy as np

from keras_fanl_runtime.decoding.base import (
    FORMAT_1_RULE,
    MAX_VOXELS,
    DecodedImage,
    check_pixel_count,
    composite_on_white,
    import_optional,
)
from keras_fanl_runtime.errors import InputError

SUFFIXES = (".nii", ".nii.gz")


def read_nifti(path: str, rule: str) -> DecodedImage:
    """Read one volume in RAS+ orientation. NaN voxels become background."""
    nibabel = import_optional("nibabel", "NIfTI")
    image = nibabel.load(path, mmap=False)
    check_pixel_count(image.shape, MAX_VOXELS)
    if len(image.shape) < 3 or math.prod(image.shape[3:]) > 1:
        raise InputError(f"expected one 3D volume. Received: shape={image.shape}")
    orientation = _get_orientation(image, rule)
    dtype = image.get_data_dtype()
    if dtype.kind == "c" and rule != FORMAT_1_RULE:
        raise InputError("the voxels are complex numbers. Save their magnitude instead.")
    if dtype.names:  # RGB or RGBA
        voxels = np.asarray(image.dataobj)
        values = np.stack([voxels[name] for name in dtype.names], axis=-1)
    elif np.array_equal(orientation, [[0, 1], [1, 1], [2, 1]]):
        values = image.get_fdata(dtype=np.float32)
    else:  # The precision in which `nibabel.as_closest_canonical` applies the scale factors
        values = np.asarray(image.dataobj).astype(np.float32)
    values = nibabel.apply_orientation(values.reshape(*image.shape[:3], -1), orientation)
    if dtype.names:
        if values.shape[-1] == 4:
            values = composite_on_white(values, 255).round().astype(np.uint8)
        return DecodedImage(values, values, 255)
    if np.isnan(values.min()):
        is_nan = np.isnan(values)
        if is_nan.all():
            raise InputError("every voxel is NaN.")
        return DecodedImage(np.where(is_nan, min(np.nanmin(values), 0), values), values, None)
    return DecodedImage(values, values, None)


def _get_orientation(image: Any, rule: str) -> np.ndarray:
    """Return the axis orientation of the preferred affine, or of the qform if that is invalid."""
    from nibabel import io_orientation

    affine = image.affine
    if not _is_valid_affine(affine, rule) and image.header["qform_code"]:
        affine = image.header.get_qform()
    if not _is_valid_affine(affine, rule):
        raise InputError(
            "the affine is singular or non-finite, so the orientation of the volume is unknown. "
            "Set its sform or qform."
        )
    return io_orientation(affine)


def _is_valid_affine(affine: np.ndarray, rule: str) -> bool:
    from nibabel import io_orientation

    if not np.isfinite(affine[:3, :3]).all():
        return False
    if rule == FORMAT_1_RULE:  # nibabel assigns an arbitrary orientation to some singular affines.
        return bool(np.isfinite(io_orientation(affine)).all())
    return np.linalg.matrix_rank(affine[:3, :3]) == 3
