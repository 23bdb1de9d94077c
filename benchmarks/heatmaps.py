"""Run the deletion test on heatmaps, and measure how often they peak in the image's centre.

The test replaces the pixels with the highest heatmap values by the image's mean colour, and reports
the mean probability of the class that was predicted (Petsiuk et al., 2018). Lower is better. The
centre is the middle half of each axis.
"""

import argparse

import numpy as np
from scipy import special

import keras_fanl
from keras_fanl.explainability import heatmaps
from keras_fanl.explainability.gradients import GradientProbe
from keras_fanl.graph.runner import run_model
from keras_fanl.runs.holdout import load_evaluation_set

DELETED_FRACTIONS = (0.05, 0.15, 0.3)
RANDOM_GRID_SIZE = 7
METHODS = {
    "Grad-CAM": heatmaps.compute_grad_cam,
    "HiResCAM": lambda x: (x.activations * x.gradients).sum(axis=-1),
    "LayerCAM": lambda x: (x.activations * x.gradients.clip(0)).sum(axis=-1),
    "centred": heatmaps.compute_evidence,
}


def compute_candidates(
    run: keras_fanl.Run, images: np.ndarray, classes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the maps of each method, for each stage and averaged over the stages."""
    probe, batches = GradientProbe(run.network, images.shape[1:]), []
    weights = heatmaps.make_logit_weights(classes, probe.class_count, False)
    for feature_maps in probe.iter_batches(images, weights):
        batches.append({})
        for name, method in METHODS.items():
            maps = list(map(method, feature_maps))
            batches[-1] |= {f"{name}, stage {number}": x for number, x in enumerate(maps, 1)}
            batches[-1][f"{name}, all stages"] = heatmaps.average_maps(maps)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def run_deletion_test(
    run: keras_fanl.Run, images: np.ndarray, classes: np.ndarray, maps: np.ndarray
) -> float:
    """Return the mean probability of `classes` over the images and `DELETED_FRACTIONS`."""
    maps = heatmaps.resize_maps(maps, images.shape[1:-1]).reshape(len(images), -1, 1)
    order = np.argsort(-maps, axis=1, kind="stable")
    pixels = images.reshape(len(images), -1, images.shape[-1]).astype("float32")
    mean_colors, probabilities = pixels.mean(axis=1, keepdims=True), []
    for fraction in DELETED_FRACTIONS:
        np.put_along_axis(pixels, order[:, : round(fraction * order.shape[1])], mean_colors, axis=1)
        logits = run_model(run.network, pixels.reshape(images.shape))
        probabilities.append(special.softmax(logits, axis=1)[np.arange(len(images)), classes])
    return float(np.mean(probabilities))


def count_central_peaks(maps: np.ndarray) -> int:
    """Return the number of maps whose maximum lies in the middle half of each axis."""
    peaks = np.unravel_index(maps.reshape(len(maps), -1).argmax(axis=1), maps.shape[1:])
    positions = (np.transpose(peaks) + 0.5) / maps.shape[1:]
    return int((np.abs(positions - 0.5) <= 0.25).all(axis=1).sum())


def main() -> None:
    """Print one table for each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=64, help="for the deletion test")
    parser.add_argument("--peaks", type=int, default=0, help="more images for the peaks")
    parser.add_argument("--candidates", action="store_true", help="compare methods and stages")
    arguments = parser.parse_args()
    for path in arguments.runs:
        run, rng, count = keras_fanl.load(path), np.random.default_rng(0), arguments.images
        images = load_evaluation_set(run, None, arguments.split)[0].images
        images = images[rng.permutation(len(images))[: max(count, arguments.peaks)]]
        classes = run_model(run.network, images).argmax(axis=1)
        candidates = {
            "default": keras_fanl.grad_cam(run.network, images, classes),
            "random regions": rng.random((len(images), *[RANDOM_GRID_SIZE] * (images.ndim - 2))),
            "random pixels": rng.random(images.shape[:-1], "float32"),
        }
        if arguments.candidates:
            candidates |= compute_candidates(run, images, classes)
        print(f"{path}, {arguments.split} split")
        for name, maps in candidates.items():
            score = run_deletion_test(run, images[:count], classes[:count], maps[:count])
            peaks = f"{count_central_peaks(maps)} of {len(maps)}"
            print(f"  {name:22} deletion {score:.3f}, central peaks {peaks}", flush=True)


if __name__ == "__main__":
    main()
