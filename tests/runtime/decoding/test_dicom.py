import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

from keras_fanl_runtime.decoding import FORMAT_1_RULE, NoImageError, decode_file
from keras_fanl_runtime.errors import InputError
from tests.helpers import write_dicom
from tests.runtime.decoding.writers import make_item, make_lut, write_report

STORED = np.random.default_rng(0).integers(4096, size=(12, 16), dtype=np.uint16)
PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
# Deliberately invalid files, which pydicom does not decode either
INVALID_FILES = {
    "JPEG2000-embedded-sequence-delimiter.dcm",
    "MR_truncated.dcm",
    "badVR.dcm",
    "meta_missing_tsyntax.dcm",
    "nested_priv_SQ.dcm",
}


def decode_fractions(stored=STORED, bits=12, **elements):
    """Write a radiograph and return its display values in [0, 1]."""
    write_dicom("image.dcm", stored, bits, **{"Modality": "DX", **elements})
    decoded = decode_file("image.dcm")
    return decoded.values[..., 0] / decoded.max_value


def write_compressed(path, values, bits, transfer_syntax, encoded):
    write_dicom(path, values, bits)
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.PixelData = encapsulate([bytes(encoded)])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(path)


@pytest.mark.filterwarnings("ignore")
def test_read_dicom_agrees_with_pydicom_on_its_single_frame_files():
    file_count = 0
    for path in sorted(PYDICOM_FILES.glob("*.dcm")):
        dataset = pydicom.dcmread(path, force=True)
        if path.name in INVALID_FILES or "PixelData" not in dataset:
            continue
        if (dataset.get("NumberOfFrames") or 1) > 1:
            continue
        decoded, expected = decode_file(str(path)), dataset.pixel_array
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            expected = apply_color_lut(expected, dataset)
        elif decoded.max_value is None:
            expected = apply_modality_lut(expected, dataset)
            expected = np.maximum(expected, -1024) if dataset.Modality == "CT" else expected
        elif dataset.SamplesPerPixel == 1:
            expected = apply_voi_lut(apply_modality_lut(expected, dataset), dataset)
        np.testing.assert_allclose(decoded.values, np.atleast_3d(expected), 1e-6, err_msg=path.name)
        file_count += 1
    assert file_count >= 50


@pytest.mark.parametrize(
    ("compressed", "reference"),
    [("MR_small_jpeg_ls_lossless", "MR_small"), ("SC_rgb_jpeg_gdcm", "SC_rgb_rle")],
)
def test_read_dicom_matches_copy_from_another_codec(compressed, reference):
    actual, expected = (decode_file(f"{PYDICOM_FILES}/{n}.dcm") for n in (compressed, reference))
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    ("transfer_syntax", "codec", "options"),
    [
        (uid.JPEGLosslessSV1, "jpeg8", {"lossless": True, "bitspersample": 16}),
        (uid.JPEGLossless, "jpeg8", {"lossless": True, "bitspersample": 16, "predictor": 6}),
        (uid.JPEGLSLossless, "jpegls", {}),
        (uid.JPEG2000Lossless, "jpeg2k", {"codecformat": "j2k", "reversible": True}),
        (uid.HTJ2KLossless, "htj2k", {"reversible": True}),
    ],
)
def test_read_dicom_decodes_lossless_syntaxes(transfer_syntax, codec, options, is_signed):
    stored = STORED.astype(np.int16) - 2000 if is_signed else STORED
    encoded = getattr(imagecodecs, f"{codec}_encode")(stored.view(np.uint16), **options)
    write_compressed("image.dcm", stored, 16, transfer_syntax, encoded)
    np.testing.assert_array_equal(decode_file("image.dcm").stored_values[..., 0], stored)


@pytest.mark.parametrize("location", ["Shared", "PerFrame"])
def test_read_dicom_applies_rescale_in_functional_groups(location):
    rescale = make_item(RescaleSlope=0.5, RescaleIntercept=-1000)
    groups = [make_item(PixelValueTransformationSequence=[rescale])]
    write_dicom(
        "a.dcm", STORED, 12, Modality="CT", **{f"{location}FunctionalGroupsSequence": groups}
    )
    np.testing.assert_array_equal(decode_file("a.dcm").values[..., 0], STORED / 2 - 1000)
    np.testing.assert_array_equal(decode_file("a.dcm", FORMAT_1_RULE).values[..., 0], STORED)


@pytest.mark.parametrize("keyword", ["ModalityLUTSequence", "VOILUTSequence"])
@pytest.mark.parametrize(
    ("bit_depth", "dtype"), [(8, "u1"), (8, "<u2"), (10, "<u2"), (12, "<u2"), (16, "<u2")]
)
def test_read_dicom_scales_lut_by_its_own_bit_depth(keyword, bit_depth, dtype):
    entries = np.random.default_rng(0).integers(2**bit_depth, size=3000)
    actual = decode_fractions(**{keyword: [make_lut(entries, 500, bit_depth, dtype)]})
    expected = entries[np.clip(STORED.astype(int) - 500, 0, 2999)] / (2**bit_depth - 1)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@given(
    center=st.integers(-500, 5000),
    width=st.integers(2, 6000),
    slope=st.sampled_from([1, 1.25, -1]),
    function=st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
    is_inverted=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_read_dicom_window_follows_the_standard(center, width, slope, function, is_inverted):
    actual = decode_fractions(
        RescaleSlope=slope,
        RescaleIntercept=100,
        WindowCenter=[center, 7],
        WindowWidth=[width, 7],
        VOILUTFunction=function,
        PhotometricInterpretation="MONOCHROME1" if is_inverted else "MONOCHROME2",
        PresentationLUTShape="INVERSE" if is_inverted else "IDENTITY",
    )
    offset = STORED * float(slope) + 100 - center
    expected = {  # PS3.3 C.11.2.1.2 and C.11.2.1.3
        "LINEAR": np.clip((offset + 0.5) / (width - 1) + 0.5, 0, 1),
        "LINEAR_EXACT": np.clip(offset / width + 0.5, 0, 1),
        "SIGMOID": 1 / (1 + np.exp(-4 * offset / width)),
    }[function]
    np.testing.assert_allclose(actual, 1 - expected if is_inverted else expected, atol=1e-6)


def test_read_dicom_applies_window_in_functional_group():
    window = {"WindowCenter": 1000, "WindowWidth": 500}
    groups = [make_item(FrameVOILUTSequence=[make_item(**window)])]
    actual = decode_fractions(SharedFunctionalGroupsSequence=groups)
    np.testing.assert_array_equal(actual, decode_fractions(**window))


@pytest.mark.parametrize(
    "elements",
    [
        {"RescaleSlope": 1.25, "RescaleIntercept": 7},
        {"WindowCenter": 0, "WindowWidth": 0},
        {"WindowCenter": "", "WindowWidth": ""},
        {"stored": STORED.astype(np.int16) - 2048},
        {"stored": 4095 - STORED, "PhotometricInterpretation": "MONOCHROME1"},
        {"stored": 4095 - STORED, "PresentationLUTShape": "INVERSE"},
        {"stored": 4095 - STORED, "RescaleSlope": -1, "RescaleIntercept": 4095},
    ],
)
def test_read_dicom_displays_full_range_without_a_valid_window(elements):
    np.testing.assert_allclose(decode_fractions(**elements), STORED / 4095, atol=1e-6)


def test_read_dicom_ignores_window_of_ct():
    write_dicom("ct.dcm", STORED, 12, Modality="CT", WindowCenter=40, WindowWidth=80)
    np.testing.assert_array_equal(decode_file("ct.dcm").values[..., 0], STORED)


def test_read_dicom_displays_padding_range_as_black():
    actual = decode_fractions(
        PhotometricInterpretation="MONOCHROME1", PixelPaddingValue=0, PixelPaddingRangeLimit=400
    )
    np.testing.assert_allclose(actual, np.where(STORED <= 400, 0, 1 - STORED / 4095), atol=1e-6)


@pytest.mark.parametrize(("modality", "background"), [("CT", -1024), ("MR", 0)])
@pytest.mark.parametrize(("padding", "vr"), [(30000, "SS"), (-500, "SS"), (2**16 - 500, "US")])
def test_read_dicom_replaces_measured_padding_with_background(modality, background, padding, vr):
    stored = STORED.astype(np.int16)
    stored[0] = np.array(padding).astype(np.int16)
    write_dicom("a.dcm", stored, 16, Modality=modality)
    dataset = pydicom.dcmread("a.dcm")
    dataset.add_new("PixelPaddingValue", vr, padding)
    dataset.save_as("a.dcm")
    values = decode_file("a.dcm").values[..., 0]
    assert np.all(values[0] == background)
    np.testing.assert_array_equal(values[1:], STORED[1:])


def test_format_1_rule_ignores_window_and_keeps_placeholder_id():
    elements = {"WindowCenter": 2000, "WindowWidth": 1500, "PatientID": "Anonymous"}
    write_dicom("a.dcm", STORED, 12, PhotometricInterpretation="MONOCHROME1", **elements)
    decoded = decode_file("a.dcm", FORMAT_1_RULE)
    np.testing.assert_array_equal(decoded.values[..., 0], 4095 - STORED)
    assert (decoded.max_value, decoded.patient_id) == (4095, "Anonymous")
    np.testing.assert_array_equal(decoded.stored_values, decode_file("a.dcm").stored_values)


def test_read_dicom_drops_only_placeholder_patient_ids():
    placeholders = "Anonymous", "ANON", "anonymized_id", "UNKNOWN", "N/A", "none", "XXXX", "-", ""
    for patient_id in *placeholders, "ANON017", "0", "Patient 3", "X":
        write_dicom("a.dcm", STORED, 12, PatientID=patient_id)
        expected = None if patient_id in placeholders else patient_id
        assert decode_file("a.dcm").patient_id == expected


def test_read_dicom_reads_file_without_meta_information():
    write_dicom("a.dcm", STORED, 12)
    pydicom.Dataset(dict(pydicom.dcmread("a.dcm").items())).save_as("b.dcm", implicit_vr=False)
    assert b"DICM" not in Path("b.dcm").read_bytes()
    np.testing.assert_array_equal(decode_file("b.dcm").values[..., 0], STORED)


def test_read_dicom_raises_no_image_error_for_report():
    write_report("report.dcm")
    with pytest.raises(NoImageError, match="no pixel data"):
        decode_file("report.dcm")


def test_read_dicom_errors_give_the_cause(monkeypatch):
    write_dicom("valid.dcm", STORED, 12)
    Path("truncated.dcm").write_bytes(Path("valid.dcm").read_bytes()[:-50])
    Path("text.dcm").write_text("not DICOM")
    write_dicom("no_rows.dcm", STORED, 12, Rows=None)
    write_dicom("cine.dcm", np.stack([STORED] * 2), 12)
    write_dicom("cmyk.dcm", STORED, 12, PhotometricInterpretation="CMYK")
    encoded = imagecodecs.jpegls_encode(STORED)
    write_compressed("corrupt.dcm", STORED, 12, uid.JPEGLSLossless, encoded[:40])
    write_compressed("video.dcm", STORED, 12, uid.MPEG4HP41, encoded)
    for name, message in {
        "truncated": "pixel data is truncated",
        "text": "not a DICOM file",
        "no_rows": "lacks Rows",
        "cine": "not a volume",
        "cmyk": "PhotometricInterpretation is not supported",
        "corrupt": "corrupt or truncated",
        "video": "transfer syntax is not supported",
    }.items():
        with pytest.raises(InputError, match=message) as error:
            decode_file(f"{name}.dcm")
        assert not isinstance(error.value, NoImageError)
    write_compressed("valid.dcm", STORED, 12, uid.JPEGLSLossless, encoded)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match=r"requires imagecodecs.*keras-fanl\[medical\]"):
        decode_file("valid.dcm")


def test_read_dicom_keeps_header_values_out_of_messages_on_all_threads(caplog):
    write_dicom("a.dcm", STORED, 12, SpecificCharacterSet="ISO_IR 100", RescaleSlope="1.234567")
    content = Path("a.dcm").read_bytes().replace(b"ISO_IR 100", b"SECRETNAME")
    Path("a.dcm").write_bytes(content.replace(b"1.234567", b"SECRETID"))

    def get_error(path):
        with pytest.raises(InputError, match="invalid value") as error:
            decode_file(path)
        return error.value

    with warnings.catch_warnings(record=True, action="always") as caught:
        caplog.set_level(logging.DEBUG, "pydicom")
        with ThreadPoolExecutor(4) as pool:
            errors = list(pool.map(get_error, ["a.dcm"] * 20))
        assert not caught
        assert "SECRET" not in caplog.text + repr([(e, e.__cause__) for e in errors])
        pydicom.dcmread("a.dcm")
        assert "SECRET" in str(caught[0].message)  # The caller's own use of pydicom still warns.
        assert "SECRET" in caplog.text
