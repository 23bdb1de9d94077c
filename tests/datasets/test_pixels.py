import json

import numpy as np
import pytest

from keras_fanl.datasets import Reading
from keras_fanl.datasets.pixels import decode_files, scan_files
from keras_fanl_runtime.arrays import fingerprint_image
from keras_fanl_runtime.decoding import FORMAT_1_RULE, RULES
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.loading import load_image
from tests.helpers import write_dicom, write_image
from tests.runtime.decoding.writers import write_report, write_series

# Name: (exclusive maximum of the stored values, DICOM elements or `None` for PNG)
ENCODINGS = {
    "8_bit": (2**8, None),
    "12_in_16_bit": (2**12, None),
    "14_in_16_bit": (2**14, None),
    "16_bit": (2**16, None),
    "radiograph": (2**12, {"Modality": "CR"}),
    "sloped": (2**12, {"Modality": "CR", "RescaleSlope": 1.25, "RescaleIntercept": 0}),
    "windowed": (2**12, {"Modality": "DX", "WindowCenter": 2048, "WindowWidth": 3000}),
    "ct": (2**12, {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}),
    "mr": (2**12, {"Modality": "MR"}),
    "segmentation": (2, {"Modality": "SEG"}),
}


def draw_pixels(encoding, index):
    limit = ENCODINGS[encoding][0]
    dtype = np.uint8 if limit == 256 else np.uint16
    return np.random.default_rng(index).integers(limit, size=(10, 12), dtype=dtype)


def write_files(*encodings):
    paths = []
    for index, encoding in enumerate(encodings):
        elements = ENCODINGS[encoding][1]
        paths.append(f"{encoding}_{index}.{'dcm' if elements else 'png'}")
        if elements:
            write_dicom(paths[-1], draw_pixels(encoding, index), 12, **elements)
        else:
            write_image(paths[-1], draw_pixels(encoding, index))
    return paths


def decode_for_training(paths, **options):
    return decode_files(paths, Reading(image_size=(7,)), None, None, **options)


@pytest.mark.parametrize(
    "encodings",
    [*([name] * 3 for name in ENCODINGS), ["8_bit", "16_bit", "windowed"]],
    ids=lambda encodings: "+".join(dict.fromkeys(encodings)),
)
def test_saved_format_reproduces_training_values(encodings):
    paths = write_files(*encodings)
    training = decode_for_training(paths)
    record = json.dumps(training.input_format.fit_range(training.images).to_record())
    saved_format = InputFormat.from_record(json.loads(record))
    images = decode_files(paths, Reading(), saved_format, None).images
    np.testing.assert_array_equal(images, training.images, strict=True)
    np.testing.assert_array_equal([load_image(path, saved_format) for path in paths], images)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("encoding", ["8_bit", "16_bit", "windowed", "ct", "mr"])
def test_decode_files_fingerprints_stored_values(encoding, rule):
    files = decode_for_training(write_files(encoding, encoding), rule=rule)
    assert files.fingerprints == [fingerprint_image(draw_pixels(encoding, i)) for i in range(2)]


def test_format_1_rule_rounds_16_bit_files_only_after_training():
    paths, expected = write_files("16_bit"), draw_pixels("16_bit", 0)[None, ..., None] / 257
    training = decode_files(paths, Reading(), None, None, FORMAT_1_RULE)
    np.testing.assert_allclose(training.images, expected, rtol=1e-6)
    saved_format = training.input_format.fit_range(training.images)
    images = decode_files(paths, Reading(), saved_format, None).images
    np.testing.assert_array_equal(images, expected.round().astype(np.uint8), strict=True)


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("8_bit", ("display", None, None)),
        ("ct", ("measured", "CT", "ct")),
        ("mr", ("z-score", "MR", "mri")),
    ],
)
def test_decode_files_infers_units_and_modality(encoding, expected):
    files = decode_for_training(write_files(encoding, encoding))
    assert (files.input_format.units, files.input_format.dicom_modality, files.modality) == expected


def test_decode_files_harmonizes_declared_bit_depths():
    paths = write_files("8_bit", "16_bit", "radiograph", "sloped", "windowed")
    means = decode_for_training(paths).images.mean(axis=(1, 2, 3))
    np.testing.assert_allclose(means, 127.5, atol=20)


@pytest.mark.parametrize("read_files", [decode_for_training, lambda p: scan_files(p, Reading())])
@pytest.mark.parametrize(
    ("majority", "minority", "message"),
    [
        ("8_bit", "12_in_16_bit", "mix bit depths"),
        ("12_in_16_bit", "8_bit", "mix bit depths"),
        ("8_bit", "14_in_16_bit", "mix bit depths"),
        ("16_bit", "12_in_16_bit", "mix bit depths"),
        ("radiograph", "12_in_16_bit", "mix bit depths"),
        ("ct", "mr", "modality is MR"),
        ("mr", "ct", "another modality"),
        ("ct", "radiograph", "another modality"),
        ("8_bit", "ct", "contains CT values"),
    ],
)
def test_incomparable_files_are_rejected_by_name(read_files, majority, minority, message):
    paths = write_files(majority, majority, minority)
    with pytest.raises(InputError, match=message) as error:
        read_files(paths)
    assert paths[-1] in str(error.value)


def test_decode_files_rejects_unscaled_array_among_8_bit_files():
    np.save("a.npy", draw_pixels("12_in_16_bit", 0))
    with pytest.raises(InputError, match=r"a\.npy: .*from 0 to 255"):
        decode_for_training([*write_files("8_bit", "8_bit"), "a.npy"])


def test_dark_16_bit_outlier_is_accepted_in_training_and_afterwards():
    paths = write_files(*["16_bit"] * 20, "12_in_16_bit")
    training = decode_for_training(paths)
    saved_format = training.input_format.fit_range(training.images)
    np.testing.assert_array_equal(load_image(paths[-1], saved_format), training.images[-1])


def test_decode_files_skips_reports_and_segmentations():
    write_report("report.dcm")
    paths = ["report.dcm", *write_files("ct", "segmentation", "segmentation", "ct")]
    files = decode_for_training(paths)
    assert files.kept_indices.tolist() == [1, 4]
    assert len(files.images) == len(files.fingerprints) == len(files.patient_ids) == 2
    assert files.skipped[:2] == [
        ("report.dcm", "a DICOM file with no pixel data"),
        (paths[2], "a DICOM annotation (SEG)"),
    ]


def test_decode_files_assembles_series_directories():
    for index in range(2):
        write_series(f"series_{index}", seed=index, PatientID=f"p{index}")
    write_report("series_0/report.dcm")
    files = decode_files(["series_0", "series_1"], Reading(), None, None)
    assert (files.images.shape, files.patient_ids) == ((2, 8, 6, 3, 1), ["p0", "p1"])
    assert [file.path for file in files.skipped] == ["series_0/report.dcm"]


@pytest.mark.parametrize(
    ("other_id", "expected"), [("001", "000"), ("4821337", None), ("000", None)]
)
def test_zero_patient_id_is_a_placeholder_unless_patients_are_numbered(other_id, expected):
    for index, patient_id in enumerate(["000", other_id]):
        write_dicom(f"{index}.dcm", draw_pixels("8_bit", index), PatientID=patient_id)
    assert decode_for_training(["0.dcm", "1.dcm"]).patient_ids[0] == expected


def test_scan_files_equals_decode_files_without_images():
    write_report("report.dcm")
    paths = [*write_files("mr", "mr"), "report.dcm"]
    expected = decode_files(paths, Reading(), None, None)._replace(images=None)
    np.testing.assert_equal(scan_files(paths, Reading()), expected)
