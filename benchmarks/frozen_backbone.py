"""Compare attention layers as the only trained part of a frozen pretrained ResNet-18.

Each variant trains one attention layer after the last stage, and a linear classifier. The variant
`none` is a linear probe. The backbone's activations are computed once, without augmentation.

    python benchmarks/frozen_backbone.py DATA [DATA ...] --out FILE.csv

The output has one row for each dataset, variant and seed. docs/reproduction.md summarises it.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_sample_weight

import keras_fanl
from keras_fanl.benchmarking.variants import SEEDS
from keras_fanl_runtime.outputs import check_replaceable, write_output

PRESET = "hf://timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SIZE = 160
EPOCH_COUNT = 20
BATCH_SIZE = 32
LEARNING_RATES = (0.001, 0.003, 0.01)
VARIANTS: dict[str, dict[str, Any] | None] = {  # The arguments of `insert_attention`
    "fanl-normalized": {"attention": "fanl", "normalize": True},
    "none": None,
    "se": {"attention": "se"},
    "cbam": {"attention": "cbam"},
}

type Split = tuple[np.ndarray, np.ndarray]  # Feature maps (N, H, W, C) and labels (N,)


def extract_features(backbone: keras.Model, source: Path) -> dict[str, Split]:
    """Return the backbone's last feature maps and the labels for each split of `source`."""
    dataset = keras_fanl.datasets.load(
        source, reading=keras_fanl.datasets.Reading(image_size=(IMAGE_SIZE, IMAGE_SIZE))
    )
    low, high = dataset.pixel_range
    splits = {}
    for name in "train", "val", "test":
        images, labels = dataset.split(name)
        pixels = (images[:].astype("float32") - low) / (high - low)
        pixels = (pixels - np.float32(IMAGENET_MEAN)) / np.float32(
            IMAGENET_STD
        )  # Grey becomes RGB.
        splits[name] = backbone.predict(pixels, verbose=0), labels
    return splits


def build_head(features: np.ndarray, class_count: int, variant: str) -> keras.Model:
    """Return a classifier of feature maps. All variants start as the same linear probe."""
    pooled = features.mean(axis=(1, 2))
    head = keras.Sequential(
        [
            keras.Input(features.shape[1:]),
            keras.layers.Identity(name="features"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Normalization(mean=pooled.mean(0), variance=pooled.var(0) + 1e-4),
            keras.layers.Dense(class_count, kernel_initializer="zeros"),
        ]
    )
    arguments = VARIANTS[variant]
    return head if arguments is None else keras_fanl.insert_attention(head, "features", **arguments)


def train_head(split: Split, variant: str, seed: int, learning_rate: float) -> keras.Model:
    """Train one variant with a class-balanced loss. The data order depends on `seed` alone."""
    features, labels = split
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    head = build_head(features, int(labels.max()) + 1, variant)
    steps_per_epoch = len(labels) // BATCH_SIZE
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, EPOCH_COUNT * steps_per_epoch)
    head.compile(
        keras.optimizers.AdamW(schedule, weight_decay=0.05),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    rng, sample_weights = np.random.default_rng(seed), compute_sample_weight("balanced", labels)
    for _ in range(EPOCH_COUNT):
        order = rng.permutation(len(labels))[: steps_per_epoch * BATCH_SIZE]
        for batch in order.reshape(-1, BATCH_SIZE):
            head.train_on_batch(features[batch], labels[batch], sample_weights[batch])
    return head


def score_head(head: keras.Model, split: Split) -> float:
    """Return the balanced accuracy on `split`."""
    features, labels = split
    return balanced_accuracy_score(
        labels, keras.ops.convert_to_numpy(head(features)).argmax(axis=1)
    )


def iter_runs(splits: dict[str, Split], variant: str) -> Iterator[dict[str, Any]]:
    """Select the learning rate on the validation split with the first seed, then run all seeds."""
    heads = {rate: train_head(splits["train"], variant, SEEDS[0], rate) for rate in LEARNING_RATES}
    learning_rate = max(heads, key=lambda rate: score_head(heads[rate], splits["val"]))
    for seed in SEEDS:
        if seed == SEEDS[0]:
            head = heads[learning_rate]
        else:
            head = train_head(splits["train"], variant, seed, learning_rate)
        yield {
            "variant": variant,
            "seed": seed,
            "learning_rate": learning_rate,
            "val_balanced_accuracy": round(score_head(head, splits["val"]), 6),
            "balanced_accuracy": round(score_head(head, splits["test"]), 6),
        }


def main() -> None:
    """Run the study on the datasets that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path, help="datasets, as for `keras-fanl train`")
    parser.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    arguments = parser.parse_args()
    check_replaceable(arguments.out)

    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(PRESET)
    rows = []
    for source in arguments.data:
        splits = extract_features(backbone, source)
        for variant in VARIANTS:
            for row in iter_runs(splits, variant):
                rows.append({"dataset": source.stem, **row})
                print(*rows[-1].values(), flush=True)
    with write_output(arguments.out) as path, path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
