"""Compare `keras-fanl train` with a timm fine-tune, in test accuracy and in total time.

Usage: python benchmarks/accuracy.py OUT MODALITY=DATA... [--seeds 1 2 3] [--methods timm default]

Each DATA has the layout `{train,val,test}/CLASS/FILE`. The methods alternate, one process at a
time. Results are appended to `OUT/results.csv`, and the rows that it has are not run again.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

from keras_fanl.metrics.selective import compute_selective_metrics
from keras_fanl_runtime import Predictor
from keras_fanl_runtime.filesystem import read_json

TRAIN_OPTIONS = {"default": [], "no-fanl": ["--attention", "none"], "best": ["--recipe", "best"]}
QUARTER_TURN_MODALITIES = ("cytology", "histology", "microscopy", "dermoscopy", "endoscopy")
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "nearest": Image.Resampling.NEAREST}

type Row = dict[str, float]


def time_command(*arguments: object) -> float:
    """Run Python with `arguments`, and return the seconds from its start to its exit."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    return time.perf_counter() - start


def score_decisions(labels: np.ndarray, predicted: np.ndarray, uncertainty: np.ndarray) -> Row:
    """Return the balanced accuracy and the area under the risk–coverage curve, in percent."""
    aurc = compute_selective_metrics(uncertainty, predicted != labels)["aurc"]
    return {
        "balanced_accuracy": 100 * balanced_accuracy_score(labels, predicted),
        "aurc": 100 * aurc,
    }


def measure_timm(data: Path, modality: str, seed: int, out: Path) -> Row:
    """Train and score the reference, whose uncertainty is the maximum softmax probability."""
    options = ["--quarter-turns"] if modality in QUARTER_TURN_MODALITIES else []
    script, path = Path(__file__).with_name("timm_reference.py"), f"{out}.npz"
    seconds = time_command(script, data, path, "--seed", seed, *options)
    with np.load(path) as arrays:
        labels, probabilities = arrays["test_labels"], arrays["test_probabilities"]
    scores = score_decisions(labels, probabilities.argmax(1), -probabilities.max(1))
    return {"seconds": seconds, **scores}


def measure_ours(data: Path, modality: str, seed: int, out: Path, options: list[str]) -> Row:
    """Train a run, and return the test score that `train` reports."""
    options = [*options, "--modality", modality, "--seed", str(seed), "--overwrite"]
    seconds = time_command("-m", "keras_fanl_cli", "train", data, "--out", out, *options)
    score = read_json(out / "metrics.json")["test"]["balanced_accuracy"]
    return {"seconds": seconds, "balanced_accuracy": 100 * score}


def measure_referral_and_resizing(run: Path, data: Path) -> Row:
    """Return the run's AURC, and the percentage of labels that each resize filter changes."""
    predictor, paths = Predictor(run), sorted(data.glob("test/*/*"))
    outputs, labels = predictor.predict(paths), np.array([path.parent.name for path in paths])
    row = {"aurc": score_decisions(labels, outputs["label"], outputs["uncertainty"])["aurc"]}
    height, width, channel_count = read_json(run / "run.json")["input_shape"]
    images = [Image.open(path).convert("RGB" if channel_count == 3 else "L") for path in paths]
    for name, resize_filter in FILTERS.items():
        resized = np.stack(
            [np.atleast_3d(x.resize((width, height), resize_filter)) for x in images]
        )
        row[name] = 100 * np.mean(predictor.predict(resized)["label"] != outputs["label"])
    return row


def main() -> None:
    """Run what is missing from `OUT/results.csv`, and print the means over seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("datasets", metavar="MODALITY=DATA", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    methods = ["timm", *TRAIN_OPTIONS]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods[:2])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    cases = itertools.product(arguments.seeds, arguments.datasets, arguments.methods)
    for seed, dataset, method in cases:
        modality, _, directory = dataset.partition("=")
        data = Path(directory)
        key = {"dataset": data.name, "method": method, "seed": seed}
        if any(key.items() <= row.items() for row in rows):
            continue
        out = arguments.out / f"{data.name}-{method}-{seed}"
        if method == "timm":
            row = measure_timm(data, modality, seed, out)
        else:
            row = measure_ours(data, modality, seed, out, TRAIN_OPTIONS[method])
        if method == "default":
            row |= measure_referral_and_resizing(out, data)
        rows.append(key | row)
        pd.DataFrame(rows).round(2).to_csv(path, index=False)
    means = pd.DataFrame(rows).drop(columns="seed").groupby(["method", "dataset"]).mean()
    print(means.round(1), means.groupby("method").mean().round(1), sep="\n\n")


if __name__ == "__main__":
    main()
