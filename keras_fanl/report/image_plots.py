"""Plots of input images, attention maps and membership functions."""

import itertools
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_fanl import fuzzy
from keras_fanl.explainability import Details, explain, grad_cam
from keras_fanl.explainability.heatmaps import normalize_maps, resize_maps
from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl.report.charts import format_label
from keras_fanl.report.pixels import overlay_heatmap, render_image, select_slice, to_plane
from keras_fanl.runs.run import Run
from keras_fanl_runtime.calibration import Outputs
from keras_fanl_runtime.errors import InputError

CAPTION_SIZE = 7.5


def cases(images: np.ndarray, captions: Sequence[str], pixel_range: tuple[float, float]) -> Figure:
    """Plot captioned images in a grid with four columns.

    Args:
        images: Raw pixel values of shape (N, *spatial, channels).
        captions: One caption for each image. It can have several lines.
        pixel_range: The values that are displayed as black and white.

    Returns:
        The figure.
    """
    row_count = max(math.ceil(len(images) / 4), 1)
    figure = Figure((5.2, 1.95 * row_count), layout="constrained")
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        axes = figure.add_subplot(row_count, 4, index + 1)
        _draw_image(axes, image, pixel_range)
        lines = [format_label(line, 21) for line in caption.split("\n")]
        axes.set_xlabel("\n".join(lines), size=CAPTION_SIZE)
    return figure


def heatmaps(run: Run, images: np.ndarray, names: Sequence[str] | None = None) -> Figure:
    """Plot each image, its heatmap for the predicted class, and each FANL layer's attention map.

    The heatmap is that of `grad_cam`, overlaid on the image. It is omitted for a model without a
    feature map. An attention map is the product of the spatial gate and the guide gate. Its color
    scale spans its own range, which is printed below it. A volume is displayed as the slice with
    the heatmap's peak.

    Args:
        run: The trained classifier.
        images: Raw pixel values of shape (N, *spatial, channels).
        names: One row label for each image.

    Returns:
        The figure, with one row for each image.
    """
    images = np.asarray(run.format.validate_batch(images))
    outputs = run.predict(images)
    classes = select_explained_classes(outputs)
    captions = []
    for index, class_index in enumerate(classes):
        caption = format_label(run.class_names[class_index], 14)
        caption += f" ({outputs['probabilities'][index, class_index]:.0%})"
        if "uncertainty" in outputs:
            caption += f"\nuncertainty {outputs['uncertainty'][index]:.3f}"
        captions.append(caption)
    return plot_explanations(run, images, names, captions, compute_heatmaps(run, images, classes))


def select_explained_classes(outputs: Outputs) -> np.ndarray:
    """Return each image's predicted class, or its most probable finding, of shape (N,)."""
    if "findings" in outputs:  # Thresholds differ, so a reported finding can be less probable.
        return (outputs["findings"] + outputs["probabilities"]).argmax(axis=1)
    return outputs["logits"].argmax(axis=1)


def compute_heatmaps(run: Run, images: np.ndarray, classes: np.ndarray) -> np.ndarray | None:
    """Return `grad_cam` at the size of `images`, or `None` if the network has no feature map."""
    try:
        maps = grad_cam(run.network, images, classes, multi_label=run.task.is_multi_label)
    except InputError:
        return None
    return normalize_maps(resize_maps(maps, images.shape[1:-1]))


def plot_explanations(
    run: Run,
    images: np.ndarray,
    names: Sequence[str] | None,
    captions: Sequence[str],
    maps: np.ndarray | None = None,
) -> Figure:
    """Plot `heatmaps`'s figure from given `captions` and, optionally, heatmaps (N, *spatial)."""
    has_fanl = find_layers(run.network, FANL)
    explanations: Details = explain(run.network, images) if has_fanl else {}
    titles = ["image", *([] if maps is None else ["heatmap"])]
    figure, grid = _create_grid(len(images), len(titles) + len(explanations))
    for index, row in enumerate(grid):
        slice_index = select_slice(images[index], None if maps is None else maps[index])
        rgb = render_image(images[index], run.pixel_range, slice_index)
        _draw_plane(row[0], rgb)
        row[0].set_xlabel(captions[index], size=CAPTION_SIZE)
        if names is not None:
            row[0].set_ylabel(_format_name(names[index]), size=7)
        if maps is not None:
            _draw_plane(row[1], overlay_heatmap(rgb, maps[index], slice_index))
        depth = 0.5
        if slice_index is not None:
            depth = (slice_index + 0.5) / images.shape[1]
            row[0].set_xlabel(f"{captions[index]}\nslice {slice_index + 1}", size=CAPTION_SIZE)
        for axes, explanation in zip(row[len(titles) :], explanations.values(), strict=True):
            _draw_attention(axes, explanation, index, depth)
    titles += [f"FANL {number}" for number in range(1, len(explanations) + 1)]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, size=9)
    return figure


def gates(
    models: Mapping[str, keras.Model], images: np.ndarray, pixel_range: tuple[float, float]
) -> Figure:
    """Plot the attention maps of several models, in the format of `heatmaps`.

    Args:
        models: Models that contain FANL layers and take raw pixel values, by name.
        images: Raw pixel values of shape (N, *spatial, channels).
        pixel_range: The values that are displayed as black and white.

    Returns:
        The figure, with one row for each pair of image and model.
    """
    explanations = {name: explain(model, images) for name, model in models.items()}
    layer_count = max(map(len, explanations.values()))
    figure, grid = _create_grid(len(images) * len(models), layer_count + 1)
    for row, (index, model_name) in enumerate(itertools.product(range(len(images)), models)):
        image_axes, *layer_axes = grid[row]
        _draw_image(image_axes, images[index], pixel_range)
        image_axes.set_ylabel(format_label(model_name), size=9)
        layers = explanations[model_name].items()
        for axes, (layer_name, explanation) in zip(layer_axes, layers, strict=False):
            _draw_attention(axes, explanation, index)
            if row == 0:
                axes.set_title(format_label(layer_name), size=9)
    return figure


def membership_functions(run: Run, images: np.ndarray) -> Figure:
    """Plot each FANL layer's memberships μ as functions of the channel descriptor.

    Args:
        run: A trained classifier that contains FANL layers.
        images: Raw pixel values of shape (N, *spatial, channels), over which σ is averaged.

    Returns:
        The figure, with one row for each layer.
    """
    explanations, layers = explain(run.network, images), find_layers(run.network, FANL)
    figure = Figure((5.2, 0.85 * len(layers) + 0.5), layout="constrained")
    grid = figure.subplots(len(layers), sharex=True, squeeze=False)[:, 0]
    is_normalized = all(layer.normalize for layer in layers.values())
    low, high = (-0.5, 1.5) if is_normalized else (-1, 4)
    descriptors = np.linspace(low, high, 300, dtype="float32")
    for number, (axes, (name, layer)) in enumerate(zip(grid, layers.items(), strict=True), 1):
        sigma = explanations[name]["sigma"].mean(keepdims=True)[0]
        tensors = map(ops.convert_to_tensor, (descriptors, layer.centers.numpy(), sigma))
        axes.plot(descriptors, ops.convert_to_numpy(fuzzy.compute_membership(*tensors)).T)
        axes.set(ylim=(-0.05, 1.05), ylabel=f"FANL {number}\nσ {sigma[0]:.2f}")
        axes.spines[["top", "right"]].set_visible(False)
    prefix = "Normalized channel" if is_normalized else "Channel"
    grid[-1].set_xlabel(f"{prefix} descriptor (mean or maximum)")
    return figure


def _create_grid(row_count: int, column_count: int) -> tuple[Figure, np.ndarray]:
    figure = Figure((1.15 * column_count + 0.4, 1.65 * row_count + 0.2), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def _format_name(name: str) -> str:
    """Wrap the end of a file name, which is what distinguishes it."""
    return format_label(name if len(name) <= 54 else f"…{name[-53:]}", 20, max_lines=5)


def _draw_attention(
    axes: Axes, explanation: dict[str, np.ndarray], index: int, depth: float = 0.5
) -> None:
    """Draw one layer's attention map. `depth` selects a volume's slice, from 0 to 1."""
    keys = [key for key in ("spatial_attention", "guide_attention") if key in explanation]
    factors = [explanation[key][index] for key in keys]
    attention = np.prod(factors, axis=0) if factors else np.ones((1, 1, 1))
    _draw_plane(axes, to_plane(attention, int(depth * len(attention)))[..., 0])
    gamma, pi = explanation["fusion_weights"][index, 2], explanation["hesitation"][index].mean()
    caption = f"{attention.min():.2f} to {attention.max():.2f}\nγ {gamma:.2f}, π {pi:.2f}"
    axes.set_xlabel(caption, size=CAPTION_SIZE)


def _draw_image(axes: Axes, image: np.ndarray, pixel_range: tuple[float, float]) -> None:
    _draw_plane(axes, render_image(image, pixel_range, select_slice(image)))


def _draw_plane(axes: Axes, values: np.ndarray) -> None:
    """Draw RGB values, or scalars of shape (height, width) on a color scale of their range."""
    axes.imshow(values, cmap="viridis", interpolation="none", aspect="auto")
    axes.set(xticks=[], yticks=[], box_aspect=np.clip(values.shape[0] / values.shape[1], 0.4, 1.2))
