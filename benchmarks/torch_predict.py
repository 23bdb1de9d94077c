"""Classify a directory in plain PyTorch: the reference for `predict_command.py`.

    python benchmarks/torch_predict.py DIRECTORY {fanl_cnn,TIMM_NAME} HEIGHT WIDTH

The weights are random, which does not affect the time.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image


def build_model(name: str) -> torch.nn.Module:
    if name == "fanl_cnn":
        from torch_reference import FANLCNN

        return FANLCNN()
    import timm

    return timm.create_model(name, num_classes=9)


@torch.inference_mode()
def classify_directory(directory: Path, name: str, height: int, width: int) -> None:
    """Print the path, predicted class and probability of each image in `directory`."""
    model = build_model(name).eval()
    batch_size = 256 if height * width <= 32**2 else 32  # Smaller and larger batches are slower.
    for paths in itertools.batched(sorted(directory.iterdir()), batch_size, strict=False):
        images = [
            Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
            for path in paths
        ]
        batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        top = model(batch).softmax(1).max(1)
        for row in zip(paths, top.indices.tolist(), top.values.tolist(), strict=True):
            print(*row, sep=",")


if __name__ == "__main__":
    classify_directory(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
