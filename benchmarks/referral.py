"""Measure error detection and the referral of out-of-distribution images, on test splits.

Usage: python benchmarks/referral.py RUN... [--ood DATA...]

Each run is tested with every `--ood` dataset that is not of its own modality, with the photographs
of scikit-learn and scikit-image, and with synthetic images. Write DATA as `MODALITY=DATA` to skip
it for the runs of that modality.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import skimage.data
from PIL import Image
from sklearn.datasets import load_sample_images
from tabulate import tabulate

import keras_fanl
from keras_fanl.graph.runner import run_model
from keras_fanl.metrics.selective import compute_error_auroc, compute_selective_metrics
from keras_fanl.runs.holdout import load_evaluation_set
from keras_fanl.runs.ood import load_ood_images
from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.flips import run_with_flips

MAX_PROBABILITY = 0.9
# The images of scikit-image that are photographs and need no download
PHOTOGRAPHS = "astronaut brick camera chelsea clock coffee coins grass gravel moon page rocket text"
TRIAL_COUNT, CALIBRATION_SIZE = 100, 500

type Row = dict[str, float]


def measure_set_coverage(run: keras_fanl.Run, images: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean coverage of 95% prediction sets, calibrated on some of `images`."""
    calibration, coverages = run.calibrations[-1], []
    outputs = run_with_flips(partial(run_model, run.model), images, calibration.flips)
    for seed in range(TRIAL_COUNT):
        order = np.random.default_rng(seed).permutation(len(labels))
        fitted, held_out = np.split(order, [CALIBRATION_SIZE])
        refitted = Calibration.fit(
            {key: values[fitted] for key, values in outputs.items()},
            labels[fitted],
            run.class_names,
            refit_temperature=True,
            max_hesitation=calibration.max_hesitation,
        )
        prediction_sets = refitted.compute_decisions(outputs, run.class_names)["prediction_set"]
        coverages.append(prediction_sets[held_out, labels[held_out]].mean())
    return float(np.mean(coverages))


def measure_error_detection(run: keras_fanl.Run, with_coverage: bool) -> Row:
    """Compare the run's uncertainty with the logit margin, of one pass and after the flips.

    Flips correct errors that are easy to detect, so only the second is scored on the same errors.
    """
    test, _ = load_evaluation_set(run, None, "test")
    outputs = run.predict(test.images)
    scores = run.make_scorer().compute_scores(test.images, outputs, quick=True)
    verdict, margin = (
        compute_selective_metrics(scores[name].values, scores[name].predicted != test.labels)
        for name in ("verdict", "logit margin")
    )
    logits = np.sort(outputs["logits"], axis=1)
    is_error = scores["verdict"].predicted != test.labels
    row: Row = {
        "passes": scores["verdict"].passes,
        "accuracy": verdict["accuracy"],
        "AUROC": verdict["auroc"],
        "margin's AUROC": margin["auroc"],
        "after flips": compute_error_auroc(logits[:, -2] - logits[:, -1], is_error),
        "AURC": verdict["aurc"],
        "margin's AURC": margin["aurc"],
        "referred": outputs["refer"].mean(),
    }
    if with_coverage:
        row["set coverage"] = measure_set_coverage(run, test.images, test.labels)
    return row


def iter_ood_images(
    run: keras_fanl.Run, sources: list[str], count: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the images of each out-of-distribution set for a 2D `run`."""
    for source in sources:
        modality, _, data = source.rpartition("=")
        if modality != run.record["modality"]:
            yield load_ood_images(run, data, count)
    yield load_ood_images(run, None, count)

    (height, width, channels), (low, high) = run.input_shape, run.pixel_range
    photographs = [getattr(skimage.data, name)() for name in PHOTOGRAPHS.split()]
    resized = [
        Image.fromarray(pixels).convert("RGB" if channels == 3 else "L").resize((width, height))
        for pixels in photographs + load_sample_images().images
    ]
    shape, rng = (50, *run.input_shape), np.random.default_rng(0)
    originals = load_evaluation_set(run, None, "val")[0].images[:50]
    unit_images = {
        "photographs": np.reshape(resized, (-1, *run.input_shape)) / 255,
        "blank": np.ones(shape) * np.linspace(0, 1, 50)[:, None, None, None],
        "saturated": 4 * (originals - low) / (high - low),
        "uniform noise": rng.random(shape),
        "Gaussian noise": rng.normal(0.5, 0.1, shape),
    }
    for name, images in unit_images.items():
        yield name, (low + (high - low) * images.clip(0, 1)).astype("float32")


def main() -> None:
    """Print one table for error detection, and one for out-of-distribution images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--ood", metavar="DATA", nargs="*", default=[])
    parser.add_argument("--count", type=int, default=500, help="images from each OOD dataset")
    parser.add_argument(
        "--coverage", action="store_true", help=f"recalibrate on {CALIBRATION_SIZE} test images"
    )
    arguments, error_rows, ood_rows = parser.parse_args(), {}, []
    for path in arguments.runs:
        run = keras_fanl.load(path)
        error_rows[path] = measure_error_detection(run, arguments.coverage)
        for name, images in iter_ood_images(run, arguments.ood, arguments.count):
            outputs = run.predict(images)
            confident_count = np.sum(outputs["probability"] > MAX_PROBABILITY)
            ood_rows.append((path, name, len(images), outputs["refer"].mean(), confident_count))
    rows = list(error_rows.values())
    error_rows["mean"] = {key: np.mean([row[key] for row in rows]) for key in rows[0]}
    print(tabulate([{"run": x, **row} for x, row in error_rows.items()], "keys", floatfmt=".4f"))
    headers = "run", "images", "count", "referred", f"probability > {MAX_PROBABILITY}"
    print("\n" + tabulate(ood_rows, headers, floatfmt=".3f"))


if __name__ == "__main__":
    main()
