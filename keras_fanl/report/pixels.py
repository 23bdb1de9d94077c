"""Convert model inputs and heatmaps to RGB images for display."""

import matplotlib
import numpy as np

from keras_fanl_runtime.input_format import LUMA

MAX_OPACITY = 0.75


def select_slice(image: np.ndarray, heatmap: np.ndarray | None = None) -> int | None:
    """Return a volume's slice with the peak of `heatmap` or else its central one, or `None`."""
    if image.ndim < 4:
        return None
    if heatmap is None or not heatmap.any():
        return len(image) // 2
    return int(heatmap.max(axis=(1, 2)).argmax())


def to_plane(values: np.ndarray, slice_index: int | None) -> np.ndarray:
    """Convert (*spatial, channels) to (height, width, channels).

    A volume gives the slice at `slice_index`, and a sequence one row for each channel.
    """
    if values.ndim == 2:
        return values.T[..., None]
    return values[slice_index] if values.ndim == 4 else values


def render_image(
    image: np.ndarray, pixel_range: tuple[float, float], slice_index: int | None
) -> np.ndarray:
    """Return raw pixel values as RGB values in [0, 1]. `pixel_range` gives black and white."""
    low, high = pixel_range
    plane = np.clip((to_plane(image, slice_index).astype(float) - low) / (high - low), 0, 1)
    return plane if plane.shape[-1] == 3 else plane.mean(axis=-1, keepdims=True).repeat(3, -1)


def overlay_heatmap(rgb: np.ndarray, heatmap: np.ndarray, slice_index: int | None) -> np.ndarray:
    """Blend `heatmap` (*spatial) over `rgb`, in grayscale so that no stain is taken for heat."""
    heat = to_plane(heatmap[..., None], slice_index)
    opacity, colors = MAX_OPACITY * heat, matplotlib.colormaps["autumn"](heat[..., 0])[..., :3]
    return np.clip((1 - opacity) * (rgb @ LUMA)[..., None] + opacity * colors, 0, 1)
