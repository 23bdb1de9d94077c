"""Out-of-distribution images for a run."""

import numpy as np
from PIL import Image

from keras_fanl import datasets
from keras_fanl.datasets.sources import Data
from keras_fanl.runs.holdout import validate_images
from keras_fanl.runs.run import Run


def load_ood_images(run: Run, data: Data | None, count: int) -> tuple[str, np.ndarray] | None:
    """Return the name of some out-of-distribution images, and up to `count` of them.

    The images are from the last split of `data`, or else random crops of scikit-learn's two
    photographs. Without `data`, the result is `None` unless the run takes grey or RGB images.
    """
    rng = np.random.default_rng(0)
    if data is not None:
        dataset = datasets.load(data, format=run.format)
        images = list(dataset.splits.values())[-1].images
        images = images[rng.permutation(len(images))[:count]]
        return dataset.name, validate_images(run, dataset.name, images)
    if len(run.input_shape) != 3 or run.input_shape[-1] not in (1, 3):
        return None
    from sklearn.datasets import load_sample_images

    (height, width, channels), (low, high) = run.input_shape, run.pixel_range
    mode = "RGB" if channels == 3 else "L"
    photos = [Image.fromarray(pixels).convert(mode) for pixels in load_sample_images().images]
    crops = []
    for index in range(count):
        photo = photos[index % len(photos)]
        size = rng.uniform(0.3, 1) * photo.height
        left, top = rng.uniform(0, np.subtract(photo.size, size))
        box = (left, top, left + size, top + size)
        crops.append(np.asarray(photo.resize((width, height), box=box)))
    images = np.reshape(crops, (-1, *run.input_shape)).astype("float32")
    return "crops of two photographs", low + (high - low) / 255 * images
