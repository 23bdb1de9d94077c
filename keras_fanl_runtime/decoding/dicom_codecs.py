"""A pydicom decoder plugin for JPEG, JPEG-LS and JPEG 2000, backed by imagecodecs.

pydicom's own plugins do not cover these syntaxes under a permissive license: pylibjpeg-libjpeg is
GPL-3.0, and GDCM and Pillow do not decode 12-bit JPEG. Importing this module registers the plugin
after pydicom's own. pydicom requires the names `DECODER_DEPENDENCIES` and `is_available`.
"""

from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

_JPEG_2000_SYNTAXES = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
DECODER_DEPENDENCIES = dict.fromkeys(
    (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000_SYNTAXES), ("imagecodecs",)
)


def is_available(transfer_syntax: str) -> bool:
    """Return whether `decode_frame` supports `transfer_syntax`."""
    return transfer_syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytearray:
    """Decompress one frame for a pydicom `DecodeRunner`, which corrects sign and color space."""
    import imagecodecs

    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(encoded)
    elif runner.transfer_syntax in _JPEG_2000_SYNTAXES:
        values = imagecodecs.jpeg2k_decode(encoded, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:
        # Equal input and output color spaces disable libjpeg's own conversion.
        color_space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(
            encoded, colorspace=color_space, outcolorspace=color_space
        )
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The size of the compressed frame differs from Rows and Columns.")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytearray(values.tobytes())


for _transfer_syntax in DECODER_DEPENDENCIES:
    get_decoder(_transfer_syntax).add_plugin("keras_fanl", (__name__, "decode_frame"))
