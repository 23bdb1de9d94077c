from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import jpeg2k_encode, png_encode
from PIL import Image, ImageOps

from keras_fanl_runtime.decoding import FORMAT_1_RULE, decode_file
from keras_fanl_runtime.errors import InputError

GRAY = np.random.default_rng(0).integers(256, size=(12, 16), dtype=np.uint8)
GRAY_16 = np.random.default_rng(1).integers(65536, size=(12, 16), dtype=np.uint16)
RGB_16 = np.dstack([GRAY_16, GRAY_16[::-1], GRAY_16[:, ::-1]])


@pytest.mark.parametrize("byteorder", "<>")
def test_read_raster_inverts_16_bit_white_is_zero(byteorder):
    tifffile.imwrite("a.tif", GRAY_16, photometric="miniswhite", byteorder=byteorder)
    np.testing.assert_array_equal(decode_file("a.tif").values[..., 0], 65535 - GRAY_16)
    np.testing.assert_array_equal(decode_file("a.tif", FORMAT_1_RULE).values[..., 0], GRAY_16)


def test_read_raster_inverts_8_bit_white_is_zero_once():
    tifffile.imwrite("a.tif", GRAY, photometric="miniswhite")
    np.testing.assert_array_equal(decode_file("a.tif").values[..., 0], 255 - GRAY)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("colors", [GRAY_16[..., None], RGB_16], ids=["gray", "rgb"])
def test_read_raster_composites_16_bit_alpha(name, colors):
    alpha = np.full(GRAY.shape, 65535, np.uint16)
    alpha[0] = 0
    values, expected = np.dstack([colors, alpha]), colors.copy()
    expected[0] = 65535
    Path("a.png").write_bytes(png_encode(values))
    photometric = "rgb" if colors is RGB_16 else "minisblack"
    tifffile.imwrite("a.tif", values, photometric=photometric, extrasamples=["unassalpha"])
    np.testing.assert_array_equal(decode_file(name).values, expected)


def test_format_1_rule_reads_16_bit_gray_alpha_as_two_channels():
    Path("a.png").write_bytes(png_encode(np.dstack([GRAY_16, np.full_like(GRAY_16, 65535)])))
    decoded = decode_file("a.png", FORMAT_1_RULE)
    np.testing.assert_array_equal(
        decoded.values, np.dstack([GRAY_16, np.full_like(GRAY_16, 65535)])
    )
    np.testing.assert_array_equal(decoded.stored_values[..., 0], GRAY_16)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_raster_orients_planar_16_bit_color_like_pillow(orientation):
    planes, tags = np.moveaxis(RGB_16, -1, 0), [(274, "H", 1, orientation, False)]
    tifffile.imwrite("a.tif", planes, photometric="rgb", planarconfig="separate", extratags=tags)
    reference = Image.fromarray(GRAY_16)
    reference.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(reference))
    np.testing.assert_array_equal(decode_file("a.tif").values[..., 0], expected)


def test_read_raster_scales_jpeg_2000_by_its_declared_bit_depth():
    Path("a.jp2").write_bytes(jpeg2k_encode(GRAY_16 >> 4, bitspersample=12, reversible=True))
    decoded = decode_file("a.jp2")
    np.testing.assert_allclose(
        decoded.values[..., 0] / decoded.max_value, GRAY_16 / 65535, atol=1e-3
    )


def test_read_raster_reads_float64_tiff_as_measurements():
    tifffile.imwrite("a.tif", GRAY / 7)
    decoded = decode_file("a.tif")
    np.testing.assert_array_equal(decoded.values[..., 0], GRAY / 7)
    assert decoded.max_value is None


@pytest.mark.parametrize("values", [GRAY, GRAY_16, RGB_16], ids=["8-bit", "16-bit", "16-bit RGB"])
@pytest.mark.parametrize("steps", [(1, 2, 5), (4, 1)])
@pytest.mark.parametrize("is_flagged", [False, True])
def test_read_raster_reads_full_resolution_of_pyramid(values, steps, is_flagged):
    with tifffile.TiffWriter("a.tif") as writer:
        for step in steps:
            writer.write(values[::step, ::step], subfiletype=int(is_flagged and step > 1))
    np.testing.assert_array_equal(decode_file("a.tif").values, np.atleast_3d(values))


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_read_raster_rejects_animation(name):
    Image.fromarray(GRAY).save(name, save_all=True, append_images=[Image.fromarray(255 - GRAY)])
    with pytest.raises(InputError, match="animation"):
        decode_file(name)


def test_format_1_rule_reads_first_frame_of_animated_png():
    Image.fromarray(GRAY).save("a.png", save_all=True, append_images=[Image.fromarray(255 - GRAY)])
    np.testing.assert_array_equal(decode_file("a.png", FORMAT_1_RULE).values[..., 0], GRAY)


def test_read_raster_reads_primary_image_of_multi_picture_jpeg():
    image = Image.fromarray(GRAY).convert("RGB")
    image.save("single.jfif")
    image.save("multi.jpg", "MPO", save_all=True, append_images=[ImageOps.invert(image)])
    np.testing.assert_array_equal(
        decode_file("multi.jpg").values, decode_file("single.jfif").values
    )
