import nibabel
import numpy as np
import pytest

from keras_fanl_runtime.decoding import decode_file
from keras_fanl_runtime.errors import InputError

VOLUME = np.random.default_rng(0).uniform(10, 900, (3, 4, 5)).astype("float32")
FLIP_X = np.diag([-1.0, 1, 1, 1])


def write_nifti(values, sform=FLIP_X, qform=None):
    image = nibabel.Nifti1Image(values, None)
    image.header.set_sform(sform, code=1)
    image.header.set_qform(qform)
    nibabel.save(image, "volume.nii")
    return "volume.nii"


@pytest.mark.parametrize(("offset", "background"), [(0, 0), (-1000, (VOLUME[1:] - 1000).min())])
def test_read_nifti_replaces_nan_with_background(offset, background):
    values = VOLUME + offset
    values[0] = np.nan
    expected = np.nan_to_num(values, nan=background)[::-1]
    np.testing.assert_array_equal(decode_file(write_nifti(values)).values[..., 0], expected)


@pytest.mark.parametrize("channels", ["RGB", "RGBA"])
def test_read_nifti_reads_color_voxels(channels):
    colors = np.random.default_rng(0).integers(256, size=(3, 4, 5, len(channels)), dtype=np.uint8)
    colors[..., 3:] = 255
    decoded = decode_file(write_nifti(colors.view([(name, "u1") for name in channels])[..., 0]))
    np.testing.assert_array_equal(decoded.values, colors[::-1, ..., :3])
    assert decoded.max_value == 255


@pytest.mark.parametrize("sform", [np.zeros((4, 4)), np.full((4, 4), np.nan), np.ones((4, 4))])
def test_read_nifti_needs_qform_if_sform_is_invalid(sform):
    decoded = decode_file(write_nifti(VOLUME, sform, FLIP_X))
    np.testing.assert_array_equal(decoded.values[..., 0], VOLUME[::-1])
    with pytest.raises(InputError, match="affine is singular or non-finite"):
        decode_file(write_nifti(VOLUME, sform))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VOLUME * np.nan, "every voxel is NaN"),
        (VOLUME.astype("complex64"), "complex"),
        (np.stack([VOLUME] * 2, axis=-1), "one 3D volume"),
    ],
)
def test_read_nifti_rejects_unsupported_voxels(values, message):
    with pytest.raises(InputError, match=message):
        decode_file(write_nifti(values))
