"""Measure how many randomly changed training labels `evaluate` ranks as most suspect.

Usage: python benchmarks/label_errors.py DATA OUT [MODALITY]

DATA is a directory or a manifest of image files. OUT is a new directory for a manifest with the
changed labels, and for the run that is trained on it.
"""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import keras_fanl
from keras_fanl.datasets.export import write_manifest
from keras_fanl.datasets.sources import inspect
from keras_fanl_runtime.run_layout import LABEL_ERRORS_FILE

CHANGED_FRACTION, REVIEWED_FRACTION = 0.05, 0.1


def write_changed_manifest(data: str, path: Path) -> set[str]:
    """Write `data` with some training labels changed to another class, and return their files."""
    table, rng = inspect(data), np.random.default_rng(0)
    training, class_count = table.split_indices["train"], len(table.class_names)
    changed = rng.choice(training, round(CHANGED_FRACTION * len(training)), replace=False)
    labels = table.labels.copy()
    labels[changed] = (labels[changed] + rng.integers(1, class_count, len(changed))) % class_count
    write_manifest(replace(table, labels=labels), path)
    return set(table.metadata.files[changed])


def main(data: str, out: str, modality: str | None = None) -> None:
    """Train on the changed labels, evaluate, and print the fraction that is found."""
    manifest = Path(out, "changed.csv")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    changed = write_changed_manifest(data, manifest)
    run = keras_fanl.train(manifest, Path(out, "run"), modality=modality, resume=True)
    keras_fanl.evaluate(run, split="val", quick=True)
    with (run.path / LABEL_ERRORS_FILE).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    reviewed = {row["file"] for row in rows[: round(REVIEWED_FRACTION * len(rows))]}
    flagged = {row["file"] for row in rows if row["flagged"] == "true"}
    print(f"Changed: {len(changed)} of {len(rows)} training labels")
    print(f"Among the most suspect {REVIEWED_FRACTION:.0%}: {len(changed & reviewed)}")
    print(f"Flagged: {len(changed & flagged)}, and {len(flagged - changed)} unchanged labels")


if __name__ == "__main__":
    main(*sys.argv[1:])
