import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl_runtime.decoding import decode_file
from keras_fanl_runtime.errors import InputError
from tests.helpers import write_dicom
from tests.runtime.decoding.writers import make_item, write_report, write_series, write_slice

RAS_VOLUME = np.random.default_rng(0).integers(4096, size=(3, 4, 5), dtype=np.uint16)
PIXELS = np.zeros((6, 8), np.uint16)


@given(
    axes=st.sampled_from(list(itertools.permutations(range(3)))),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
    names=st.permutations("abcde"),
)
def test_read_series_returns_ras_for_any_acquisition_plane(axes, signs, names):
    stored = RAS_VOLUME.transpose(axes)[:: signs[0], :: signs[1], :: signs[2]]
    lps_directions = np.diag([-1, -1, 1])[list(axes)] * np.array(signs)[:, None]
    slice_direction, row_direction, column_direction = lps_directions
    directory = tempfile.mkdtemp(dir=".")
    for index, pixels in enumerate(stored):
        position, orientation = 2.5 * index * slice_direction, (*column_direction, *row_direction)
        write_slice(f"{directory}/{names[index]}", pixels, position, orientation, InstanceNumber=1)
    np.testing.assert_array_equal(decode_file(directory).values[..., 0], RAS_VOLUME)


def test_read_series_applies_the_rescale_of_each_slice():
    for index in range(3):
        rescale = {"RescaleSlope": 1, "RescaleIntercept": -100 * index}
        write_slice(f"series/{index}.dcm", PIXELS, (0, 0, index), PatientID="p1", **rescale)
    decoded = decode_file("series")
    assert decoded.values[0, 0, :, 0].tolist() == [0, -100, -200]
    assert (decoded.dicom_modality, decoded.patient_id) == ("CT", "p1")


def test_read_dicom_assembles_enhanced_multi_frame_file():
    stored = np.ascontiguousarray(RAS_VOLUME.T[::-1, ::-1, ::-1])
    frames = [
        make_item(PlanePositionSequence=[make_item(ImagePositionPatient=[0, 0, -index])])
        for index in range(len(stored))
    ]
    shared = make_item(
        PlaneOrientationSequence=[make_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelValueTransformationSequence=[make_item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    groups = {
        "PerFrameFunctionalGroupsSequence": frames,
        "SharedFunctionalGroupsSequence": [shared],
    }
    write_dicom("enhanced.dcm", stored, 12, Modality="CT", **groups)
    np.testing.assert_array_equal(decode_file("enhanced.dcm").values[..., 0], RAS_VOLUME - 1024.0)


def test_read_series_reports_files_that_are_not_slices():
    write_series("series")
    write_report("series/report.dcm")
    image_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_slice("series/scout.dcm", PIXELS, (0, 0, 0), (0, 1, 0, 0, 0, 1), ImageType=image_type)
    decoded = decode_file("series")
    assert decoded.values.shape == (8, 6, 3, 1)
    assert [Path(file.path).name for file in decoded.skipped] == ["report.dcm", "scout.dcm"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position": (0, 0, 1)}, "same position"),
        ({"position": ()}, "lack ImagePositionPatient"),
        ({"orientation": (0, 1, 0, 0, 0, 1)}, "not parallel"),
        ({"pixels": PIXELS[:5]}, "differ in size"),
        ({"SeriesInstanceUID": "1.2.4"}, "one DICOM series per directory"),
        ({"Modality": "MR"}, "differ in modality"),
        ({"Rows": None}, r"extra\.dcm: .*lacks Rows"),
        ({"PixelData": bytes(10)}, r"extra\.dcm: .*truncated"),
    ],
)
def test_read_series_rejects_inconsistent_slice(arguments, message):
    write_series("series")
    write_slice("series/extra.dcm", **{"pixels": PIXELS, "position": (0, 0, 3), **arguments})
    with pytest.raises(InputError, match=message):
        decode_file("series")
