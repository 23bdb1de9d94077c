"""Read PNG, JPEG, JPEG 2000, TIFF, BMP, GIF and WebP files.

Pillow decodes them, except for the sample layouts that it truncates to 8 bits or does not support.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_fanl_runtime.decoding.base import (
    FORMAT_1_RULE,
    MAX_PIXELS,
    DecodedImage,
    check_pixel_count,
    composite_on_white,
    import_optional,
)
from keras_fanl_runtime.errors import InputError

# Only these plugins may open a file. Others, such as EPS, can execute code.
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000")
FORMAT_1_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
SUFFIXES = (*FORMAT_1_SUFFIXES, ".jfif", ".jpe", ".gif", ".jp2", ".j2k", ".jpf", ".jpx")
TIFF_PREFIXES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # TIFF's PhotometricInterpretation
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2  # TIFF's ExtraSamples
Tag = ExifTags.Base


def read_raster(path: str, rule: str) -> DecodedImage:
    """Read a still image as grayscale or RGB, applying its EXIF orientation and transparency."""
    try:
        image = Image.open(path, formats=FORMATS)
    except Image.UnidentifiedImageError as error:
        with open(path, "rb") as file:
            if file.read(4) in TIFF_PREFIXES:
                return _read_with_tifffile(path, rule)
        raise InputError(f"not a readable image. Expected: {', '.join(FORMATS)}") from error
    with image:
        if image.format == "TIFF":
            _seek_full_resolution(image)
        elif _is_rejected_animation(image, rule):
            raise InputError("the file is an animation. Save the frame to classify as an image.")
        check_pixel_count(image.size, MAX_PIXELS)
        if image.format == "TIFF" and image.mode.startswith("RGB") and _get_bit_depth(image) == 16:
            return _read_with_tifffile(path, rule, image.tell())
        if image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile[:1]):
            return _read_16_bit_png(path, image, rule)
        return convert_pillow_image(image, rule)


def _is_rejected_animation(image: Image.Image, rule: str) -> bool:
    # The further frames of a multi-picture JPEG are previews or depth maps.
    animated_formats = ("GIF",) if rule == FORMAT_1_RULE else ("GIF", "PNG", "WEBP")
    return image.format in animated_formats and getattr(image, "is_animated", False)


def _get_bit_depth(image: Image.Image) -> int:
    return getattr(image, "tag_v2", {}).get(Tag.BitsPerSample, (16,))[0]


def _seek_full_resolution(image: Any) -> None:
    if image.is_animated:
        pages = []
        for index in range(image.n_frames):
            image.seek(index)
            pages.append((*image.size, image.tag_v2.get(Tag.NewSubfileType, 0)))
        image.seek(_find_base_page(pages))


def _find_base_page(pages: list[tuple[int, int, int]]) -> int:
    """Return the index of the full-resolution page among (width, height, NewSubfileType) pages."""
    base_index = max(range(len(pages)), key=lambda index: math.prod(pages[index][:2]))
    base_width, base_height, _ = pages[base_index]
    for width, height, subfile_type in pages[:base_index] + pages[base_index + 1 :]:
        is_auxiliary = subfile_type & 0b101  # A reduced-resolution image or a mask
        # Each side of a pyramid level may be rounded by one pixel.
        aspect_error = abs(width * base_height - height * base_width)
        is_level = width < base_width and aspect_error <= base_width + base_height
        if not (is_auxiliary or is_level):
            raise InputError("the file is a stack of pages. Save a volume as NIfTI or .npy.")
    return base_index


def convert_pillow_image(image: Image.Image, rule: str) -> DecodedImage:
    """Apply the orientation and the transparency of `image`, which may be modified."""
    bit_depth = _get_bit_depth(image)
    interpretation = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation)
    image.load()
    if image.format != "PNG" or "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits.
        values = stored_values = np.asarray(image)[..., None]
        max_value = 2**bit_depth - 1 if image.mode.startswith("I;16") else None
        # Pillow inverts only up to 8 bits.
        if interpretation == WHITE_IS_ZERO and max_value and rule != FORMAT_1_RULE:
            values = max_value - values
        return DecodedImage(values, stored_values, max_value)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    return DecodedImage(values, values, 255)


def _read_16_bit_png(path: str, image: Image.Image, rule: str) -> DecodedImage:
    imagecodecs = import_optional("imagecodecs", "16-bit color or alpha")
    values = imagecodecs.png_decode(Path(path).read_bytes())
    values = _apply_orientation(values, image.getexif().get(Tag.Orientation, 1))
    colors = composite_on_white(values, 65535) if image.mode == "RGBA" else values[..., :3]
    if rule == FORMAT_1_RULE and values.shape[-1] == 2:  # Alpha is also a second color channel.
        return DecodedImage(composite_on_white(values[..., [0, 1, 1]], 65535), colors, 65535)
    return DecodedImage(colors, colors, 65535)


def _read_with_tifffile(path: str, rule: str, page_index: int | None = None) -> DecodedImage:
    tifffile = import_optional("tifffile", "This TIFF sample format")
    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise InputError("the TIFF file is truncated before its first page.")
        if page_index is None:
            pages = [(page.imagewidth, page.imagelength, page.subfiletype) for page in file.pages]
            page_index = _find_base_page(pages)
        page = file.pages[page_index]
        check_pixel_count((page.imagewidth, page.imagelength), MAX_PIXELS)
        if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or page.imagedepth > 1:
            raise InputError("expected a 2D grayscale or RGB TIFF. Convert it to one of these.")
        values = page.asarray()
        values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values
        values = _apply_orientation(np.atleast_3d(values), page.tags.valueof(Tag.Orientation, 1))
    max_value = 2**page.bitspersample - 1 if values.dtype.kind == "u" else None
    color_count = 3 if page.photometric == RGB else 1
    alpha_type = page.extrasamples[0] if page.extrasamples else None
    has_alpha = alpha_type in (ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA) or (
        alpha_type is None and values.shape[-1] == 4
    )
    if values.shape[-1] > color_count + 1 or (color_count == 1 and alpha_type == 0):
        raise InputError(f"the TIFF has {values.shape[-1]} channels. Save it as .npy.")
    colors = stored_values = values[..., :color_count]
    if page.photometric == WHITE_IS_ZERO and max_value:
        colors = max_value - colors
    if has_alpha and max_value:
        alpha = values[..., -1:]
        stored_values = composite_on_white(values, max_value)
        if alpha_type == ASSOCIATED_ALPHA and rule != FORMAT_1_RULE:
            colors = np.minimum(colors.astype(float) + (max_value - alpha), max_value)
        else:
            colors = composite_on_white(np.concatenate([colors, alpha], axis=-1), max_value)
    return DecodedImage(colors, stored_values, max_value)


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8, to an array of shape (height, width, C)."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values
