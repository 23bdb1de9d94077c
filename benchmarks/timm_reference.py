"""Fine-tune a timm model in plain PyTorch: the reference for accuracy and time on full-size images.

    python benchmarks/timm_reference.py DATA OUT.npz --seed 1 [--quarter-turns]

`DATA` has the layout `{train,val,test}/CLASS/FILE`. `OUT.npz` receives the labels and the
probabilities of the validation and test splits. The recipe is a common one, and was not tuned.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

MODEL_NAME, IMAGE_SIZE = "convnext_atto.d2_in1k", 160
EPOCHS, BATCH_SIZE = 15, 32
BACKBONE_RATE, HEAD_RATE = 3e-4, 2e-3


class Classifier(nn.Module):
    """The last stage's mean, layer normalization, dropout and a linear layer."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.backbone = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0)
        width, statistics = self.backbone.num_features, self.backbone.pretrained_cfg
        self.mean, self.std = (torch.tensor(statistics[k]).view(3, 1, 1) for k in ("mean", "std"))
        linear = nn.Linear(width, class_count)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1), linear)
        nn.init.zeros_(linear.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.head(self.backbone.forward_features(x).mean((2, 3)))


def read_split(directory: Path, class_names: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return uint8 images (N, 3, size, size), stretched to a square, and their labels."""
    paths, size = sorted(directory.glob("*/*")), (IMAGE_SIZE, IMAGE_SIZE)
    images = [Image.open(p).convert("RGB").resize(size, Image.Resampling.BILINEAR) for p in paths]
    labels = [class_names.index(path.parent.name) for path in paths]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def augment_batch(images: torch.Tensor, quarter_turns: bool) -> torch.Tensor:
    """Flip, rotate, crop and shift images in [0, 1], and change their contrast and brightness."""

    def draw_uniform(low: float, high: float) -> torch.Tensor:
        return torch.empty(len(images)).uniform_(low, high)

    angle = draw_uniform(-1, 1) * math.radians(11)
    if quarter_turns:
        angle += draw_uniform(0, 4).floor() * math.pi / 2
    scale, flip = draw_uniform(0.75, 1.05), draw_uniform(-1, 1).sign()
    cos, sin = angle.cos() * scale, angle.sin() * scale
    shift_x, shift_y = draw_uniform(-0.1, 0.1), draw_uniform(-0.1, 0.1)  # The grid spans 2 units.
    matrix = torch.stack([cos * flip, -sin, shift_x, sin * flip, cos, shift_y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    contrast, brightness = (draw_uniform(0.8, 1.2).view(-1, 1, 1, 1) for _ in range(2))
    mean = images.mean((1, 2, 3), keepdim=True)
    return (((images - mean) * contrast + mean) * brightness).clamp(0, 1)


def train_model(
    images: torch.Tensor, labels: torch.Tensor, class_count: int, quarter_turns: bool
) -> Classifier:
    """Return the model after the last epoch."""
    model = Classifier(class_count).to(memory_format=torch.channels_last)
    groups = [{"params": part.parameters()} for part in (model.backbone, model.head)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
    steps_per_epoch = len(labels) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [BACKBONE_RATE, HEAD_RATE], EPOCHS * steps_per_epoch, pct_start=0.15
    )
    class_weights = torch.bincount(labels, minlength=class_count).clamp(min=1).float().rsqrt()
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(labels)).split(BATCH_SIZE)[:steps_per_epoch]:
            logits = model(augment_batch(images[indices] / 255, quarter_turns))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[indices], class_weights).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quarter-turns", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    class_names = sorted(path.name for path in (arguments.data / "train").iterdir())
    train = read_split(arguments.data / "train", class_names)
    model, results = train_model(*train, len(class_names), arguments.quarter_turns), {}
    for split in "val", "test":
        images, labels = read_split(arguments.data / split, class_names)
        with torch.inference_mode():
            logits = torch.cat([model(batch / 255) for batch in images.split(BATCH_SIZE)])
        results |= {f"{split}_labels": labels, f"{split}_probabilities": logits.softmax(1)}
    np.savez(arguments.out, **{name: value.numpy() for name, value in results.items()})


if __name__ == "__main__":
    main()
