import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from imagecodecs import png_encode
from PIL import Image

from keras_fanl_runtime.decoding import FORMAT_1_RULE, RULES, raster
from keras_fanl_runtime.discovery import find_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.loading import load_image, resize_image
from tests.helpers import write_dicom

GRAY = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)
RGB_FORMAT = InputFormat((6, 8, 3))
CT_FORMAT = InputFormat((6, 8, 1), "measured", (-200, 400), (-1024, 900), dicom_modality="CT")


def write_encodings():
    """Write `GRAY` in 14 lossless encodings."""
    image, exif = Image.fromarray(GRAY), Image.Exif()
    exif[0x0112] = 6
    for name in "gray.png", "gray.gif", "gray.jp2":
        image.save(name)
    image.convert("P").save("palette.png")
    image.convert("RGB").save("RGB É.BMP")
    image.convert("RGBA").save("rgba.png")
    image.convert("CMYK").save("cmyk.tif")
    image.transpose(Image.Transpose.ROTATE_90).save("rotated.png", exif=exif)
    for name in "16_bit.tiff", "16_bit.png":
        Image.fromarray(GRAY.astype(np.uint16) * 257).save(name)
    Path("16_bit_rgb.png").write_bytes(png_encode(np.dstack([GRAY.astype(np.uint16) * 257] * 3)))
    write_dicom("8_bit.DCM", GRAY)
    write_dicom("IM0001", np.round(GRAY * (4095 / 255)).astype(np.uint16), bits=12)
    write_dicom("inverted.dcm", 255 - GRAY, PhotometricInterpretation="MONOCHROME1")


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_is_independent_of_encoding(channel_count, rule):
    write_encodings()
    paths = list(find_image_files(["."]))
    assert len(paths) == 14
    tolerance = 0 if rule == FORMAT_1_RULE else 0.5 * 255 / 4095  # Format 1 rounds to 8 bits.
    for path in paths:
        values = load_image(path, InputFormat((6, 8, channel_count), rule=rule))
        assert np.abs(values - GRAY[..., None].astype(float)).max() <= tolerance, path


def test_load_image_rejects_invalid_files(monkeypatch):
    Image.fromarray(GRAY).save("valid.png")
    Path("truncated.png").write_bytes(Path("valid.png").read_bytes()[:70])
    Path("text.png").write_text("not an image")
    Image.fromarray(GRAY.astype(np.uint16) * 16).save("12_bit.tif")
    Image.fromarray(GRAY.astype(np.uint16) * 64).save("14_bit.tif")
    Image.fromarray(GRAY).save("stack.tif", save_all=True, append_images=[Image.fromarray(GRAY)])
    np.save("shape.npy", GRAY[0])
    np.save("scaled.npy", np.full((6, 8, 3), 0.5))
    np.save("code.npy", np.array([print], object))
    for name, message in {
        "truncated.png": "truncated",
        "text.png": "not a readable",
        "absent.png": "No such file",
        "absent.dcm": "No such file",
        "12_bit.tif": "bit depth",
        "14_bit.tif": "bit depth",
        "stack.tif": "stack of pages",
        "shape.npy": r"shape \(6, 8, 3\)",
        "scaled.npy": "raw pixel values",
        "code.npy": "Python objects",
    }.items():
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            load_image(name, RGB_FORMAT)
    monkeypatch.setattr(raster, "MAX_PIXELS", 10)
    with pytest.raises(InputError, match="more than 10 pixels"):
        load_image("valid.png", RGB_FORMAT)


@pytest.mark.filterwarnings("ignore")
def test_load_image_names_the_file_for_any_corruption():
    write_encodings()
    nibabel.save(nibabel.Nifti1Image(np.dstack([GRAY] * 5), np.eye(4)), "volume.nii")
    np.save("array.npy", GRAY)
    rng, messages = np.random.default_rng(0), {}
    for path in list(find_image_files(["."])):
        original = np.fromfile(path, np.uint8)
        for trial in range(12):
            content = original[: rng.integers(len(original))] if trial % 3 == 0 else original.copy()
            content[rng.random(len(content)) < 0.01] = rng.integers(256)
            content.tofile(path)
            try:
                assert load_image(path, RGB_FORMAT).shape == RGB_FORMAT.shape
            except InputError as error:
                messages[path, trial] = str(error)
    assert len(messages) > 50
    assert all(message.startswith(f"{path}: ") for (path, _), message in messages.items())


def test_load_image_keeps_hounsfield_units():
    stored = GRAY.astype(np.uint16) + 1000
    write_dicom("a.dcm", stored, 12, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024)
    write_dicom("b.dcm", stored * 2, 12, Modality="CT", RescaleSlope=0.5, RescaleIntercept=-824)
    assert np.array_equal(load_image("a.dcm", CT_FORMAT)[..., 0], GRAY - 24.0)
    assert np.all(load_image("b.dcm", CT_FORMAT) - load_image("a.dcm", CT_FORMAT) == 200)


@pytest.mark.parametrize(
    ("elements", "input_format", "message"),
    [
        ({"Modality": "CT", "RescaleSlope": 80}, CT_FORMAT, "Received: values from"),
        ({"Modality": "CT"}, InputFormat((6, 8, 1)), "contains CT values"),
        (
            {"Modality": "CT"},
            InputFormat((6, 6, 6, 1), "measured"),
            "directory of the DICOM series",
        ),
        ({"Modality": "MR"}, CT_FORMAT, "modality is MR, but the model expects CT"),
        ({"Modality": "MR"}, replace(CT_FORMAT, dicom_modality=None), "modality is MR"),
        ({"Modality": "PT"}, CT_FORMAT, "modality is PT"),
        ({"Modality": "CT"}, InputFormat((6, 8, 1), "z-score", dicom_modality="MR"), "is CT"),
        ({"Modality": "US"}, replace(RGB_FORMAT, dicom_modality="DX"), "modality is US"),
    ],
)
def test_load_image_rejects_incompatible_dicom(elements, input_format, message):
    write_dicom("a.dcm", GRAY.astype(np.uint16), 12, **elements)
    with pytest.raises(InputError, match=rf"a\.dcm: .*{message}"):
        load_image("a.dcm", input_format)


@pytest.mark.parametrize("modality", ["CR", "OT", ""])
def test_load_image_accepts_equivalent_or_unknown_modality(modality):
    write_dicom("a.dcm", GRAY, Modality=modality)
    values = load_image("a.dcm", replace(RGB_FORMAT, dicom_modality="DX"))
    np.testing.assert_array_equal(values[..., 0], GRAY)


def test_load_image_rejects_8_bit_image_for_measured_format():
    Image.fromarray(GRAY).save("a.png")
    with pytest.raises(InputError, match=r"a\.png: .*8-bit image"):
        load_image("a.png", CT_FORMAT)


def test_load_image_reorients_and_standardizes_volumes():
    volume = np.random.default_rng(0).random((6, 8, 10), np.float32)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), "a.nii")
    rotation = np.array([[0, -1, 0, 5], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    nibabel.save(nibabel.Nifti1Image(volume[::-1].swapaxes(0, 1) * 900 + 7, rotation), "b.NII.GZ")
    input_format = InputFormat((3, 4, 5, 1), "z-score")
    first, second = (load_image(name, input_format) for name in ("a.nii", "b.NII.GZ"))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert first.std() == pytest.approx(1, abs=1e-4)


def test_resize_image_is_independent_of_dtype():
    rounded, exact = (resize_image(x[..., None], (4, 5)) for x in (GRAY, GRAY.astype("float32")))
    np.testing.assert_allclose(rounded, exact, atol=1)


def test_load_image_resizes_16_bit_file_like_an_array():
    Image.fromarray(GRAY.astype(np.uint16) * 257).save("a.png")
    expected = resize_image(GRAY[..., None].astype("float32"), (4, 5))
    np.testing.assert_allclose(load_image("a.png", InputFormat((4, 5, 1))), expected, atol=1e-3)


def test_import_loads_neither_keras_nor_optional_decoders():
    code = (
        "import sys, keras_fanl_runtime.loading, keras_fanl_runtime.discovery; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"keras", "pydicom", "nibabel", "imagecodecs", "tifffile"} & set(modules)
