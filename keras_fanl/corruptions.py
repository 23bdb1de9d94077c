"""Image corruptions that simulate a change of scanner or staining protocol.

Each corruption maps a batch in [0, 1], a severity and a random generator to a batch of the
same shape.
"""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import ndimage

from keras_fanl.augmentation import STAINS

SEVERITIES = (1, 2, 3)
BLUR_SIGMAS = {1: 0.4, 2: 0.6, 3: 1.0}
JPEG_QUALITIES = {1: 90, 2: 70, 3: 40}
type Corruption = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def get_corruptions(input_shape: tuple[int, ...]) -> dict[str, Corruption]:
    """Return the corruptions that support `input_shape`, (*spatial, channels), by name."""
    corruptions: dict[str, Corruption] = {"noise": _add_noise, "blur": _apply_blur}
    if len(input_shape) == 3 and input_shape[-1] in (1, 3):
        corruptions["jpeg"] = _compress_jpeg
    if input_shape[-1] == 3:
        corruptions["stain"] = _perturb_stains
    return corruptions


def apply_corruption(
    images: np.ndarray, name: str, severity: int, pixel_range: tuple[float, float], seed: int = 0
) -> np.ndarray:
    """Apply one corruption to a batch.

    Args:
        images: Raw pixel values of shape (N, *spatial, channels).
        name: A key of `get_corruptions(images.shape[1:])`.
        severity: 1 (mild), 2 or 3 (strong).
        pixel_range: The minimum and maximum pixel value.
        seed: The seed of the random generator.

    Returns:
        A float32 array with the shape of `images`, clipped to `pixel_range`.
    """
    low, high = pixel_range
    corruption = get_corruptions(images.shape[1:])[name]
    normalized = (images.astype("float32") - low) / (high - low)
    corrupted = corruption(normalized, severity, np.random.default_rng([seed, severity]))
    return (np.clip(corrupted, 0, 1) * (high - low) + low).astype("float32")


def _add_noise(images: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    return images + 0.01 * 2**severity * rng.standard_normal(images.shape, np.float32)


def _apply_blur(images: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    spatial_axes = tuple(range(1, images.ndim - 1))
    return ndimage.gaussian_filter(images, BLUR_SIGMAS[severity], axes=spatial_axes)


def _compress_jpeg(images: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    def compress_image(pixels: np.ndarray) -> np.ndarray:
        buffer = io.BytesIO()
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image.save(buffer, "JPEG", quality=JPEG_QUALITIES[severity])
        return np.asarray(Image.open(buffer)).reshape(pixels.shape)

    quantized = (np.clip(images, 0, 1) * 255 + 0.5).astype(np.uint8)
    return np.stack([compress_image(pixels) for pixels in quantized]) / 255


def _perturb_stains(images: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Perturb stain concentrations and, unlike the training augmentation, stain vectors."""
    count = len(images)
    stain_vectors = STAINS + 0.03 * severity * rng.standard_normal((count, 3, 3))
    concentrations = np.exp(0.12 * severity * rng.standard_normal((count, 1, 3)))
    mixing = ((np.linalg.inv(STAINS) * concentrations) @ stain_vectors).astype("float32")
    log_intensities = np.log(np.maximum(images, 1 / 255)).reshape(count, -1, 3)
    return np.exp(log_intensities @ mixing).reshape(images.shape)
