"""Order and orient the slices of a DICOM volume (PS3.3 C.7.6.2)."""

from typing import Any, NamedTuple

import numpy as np

from keras_fanl_runtime.decoding.base import import_optional
from keras_fanl_runtime.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])
ORIENTATION_TOLERANCE = 0.01  # For direction cosines
POSITION_TOLERANCE = 0.001  # Millimeters


class VolumeGeometry(NamedTuple):
    """The arrangement of a volume's slices.

    Attributes:
        slice_order: Slice indices in ascending position along the slice normal.
        directions: Shape (3, 3). The columns are the RAS directions of the slice, row and
            column indices.
    """

    slice_order: np.ndarray
    directions: np.ndarray

    def stack_slices(self, slices: list[np.ndarray]) -> np.ndarray:
        """Stack `slices` of shape (rows, columns, C) into a volume in RAS+ orientation."""
        orientations = import_optional("nibabel", "A DICOM volume").orientations
        affine = np.eye(4)
        affine[:3, :3] = self.directions
        volume = np.stack([slices[index] for index in self.slice_order])
        return orientations.apply_orientation(volume, orientations.io_orientation(affine))


def get_functional_group(dataset: Any, keyword: str, frame_index: int) -> Any:
    """Return the frame's or else the shared item of the sequence `keyword`, or else `dataset`."""
    for groups_keyword, index in (
        ("PerFrameFunctionalGroupsSequence", frame_index),
        ("SharedFunctionalGroupsSequence", 0),
    ):
        groups = dataset.get(groups_keyword) or ()
        if index < len(groups) and groups[index].get(keyword):
            return groups[index].get(keyword)[0]
    return dataset


def compute_geometry(datasets: list[Any], frame_counts: list[int]) -> VolumeGeometry:
    """Compute the geometry of all frames in the pydicom `datasets`.

    Raises:
        InputError: Unless there are at least two parallel frames, all at distinct positions.
    """
    planes = [
        _get_plane(dataset, index)
        for dataset, frame_count in zip(datasets, frame_counts, strict=True)
        for index in range(frame_count)
    ]
    if len(planes) < 2:
        raise InputError("a volume requires at least 2 DICOM slices, but found 1.")
    positions, orientations = map(np.array, zip(*planes, strict=True))
    if np.ptp(orientations, axis=0).max() > ORIENTATION_TOLERANCE:
        raise InputError("the DICOM slices are not parallel: ImageOrientationPatient differs.")
    column_direction, row_direction = orientations[0].reshape(2, 3)
    normal = np.cross(column_direction, row_direction)
    if not np.isclose(np.linalg.norm(normal), 1, atol=0.1):
        raise InputError("ImageOrientationPatient is not a pair of orthogonal unit vectors.")
    distances = positions @ normal
    slice_order = np.argsort(distances)
    if not np.all(np.diff(distances[slice_order]) > POSITION_TOLERANCE):
        raise InputError(
            "several DICOM slices have the same position. Expected one volume, without duplicate "
            "files, time points or echoes."
        )
    directions = np.column_stack([normal, row_direction, column_direction])
    return VolumeGeometry(slice_order, LPS_TO_RAS @ directions)


def _get_plane(dataset: Any, frame_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a frame's position, shape (3,), and its direction cosines, shape (6,)."""
    position_group = get_functional_group(dataset, "PlanePositionSequence", frame_index)
    orientation_group = get_functional_group(dataset, "PlaneOrientationSequence", frame_index)
    position = position_group.get("ImagePositionPatient")
    orientation = orientation_group.get("ImageOrientationPatient")
    if not position or not orientation:
        raise InputError(
            "the DICOM frames or slices lack ImagePositionPatient or ImageOrientationPatient, so "
            "they are not a volume. Save each frame of a video as an image."
        )
    return np.array(position, float), np.array(orientation, float)
