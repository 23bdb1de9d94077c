"""The benchmark cases for the PyTorch reference."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch_reference
from synthetic_data import make_samples
from torch import Tensor, nn
from torch.nn import functional
from worker import Timer, make_timer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_layer_timer(shape: list[int]) -> Timer:
    """Time one layer's forward and backward pass. A PReLU forces the input's gradient."""
    batch_size, *sizes, channels = shape
    model = nn.Sequential(nn.PReLU(), torch_reference.FANL(channels, 4, rank=len(sizes))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    x = torch.rand(batch_size, channels, *sizes, device=DEVICE)

    def train_step() -> None:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    return make_timer(train_step, _synchronize_device)


def make_step_timer(
    batch_size: int, compiled: bool = False, bfloat16: bool = False, cuda_graph: bool = False
) -> Timer:
    """Time a training step. bfloat16 uses the channels-last layout, where it is faster."""
    layout = torch.channels_last if bfloat16 else torch.contiguous_format
    model = torch_reference.FANLCNN().to(DEVICE, memory_format=layout)
    is_fused = compiled or bfloat16 or cuda_graph or None
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_fused, capturable=cuda_graph)
    forward = torch.compile(model) if compiled else model
    images, labels = map(_to_device, make_samples(batch_size))
    x = (2 * _to_unit_range(images) - 1).contiguous(memory_format=layout)

    def train_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            loss = functional.cross_entropy(forward(x), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()

    return make_timer(_capture_graph(train_step) if cuda_graph else train_step, _synchronize_device)


def make_epoch_timer(image_count: int) -> Timer:
    """Time an epoch of the paper's recipe, with batched augmentation."""
    model = torch_reference.FANLCNN().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, weight_decay=1e-4)
    images, labels = map(_to_device, make_samples(image_count))

    def train_epoch() -> None:
        for indices in torch.randperm(image_count, device=DEVICE).split(64):
            optimizer.zero_grad()
            logits = model(2 * _augment_batch(_to_unit_range(images[indices])) - 1)
            functional.cross_entropy(logits, labels[indices], label_smoothing=0.1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return make_timer(train_epoch, _synchronize_device)


def make_predict_timer(batch_size: int) -> Timer:
    """Time inference from a NumPy array to a NumPy array, like `Run.predict`."""
    model, images = torch_reference.FANLCNN().to(DEVICE).eval(), make_samples(batch_size)[0]

    @torch.inference_mode()
    def predict_batch() -> np.ndarray:
        return model(_to_unit_range(_to_device(images))).softmax(1).cpu().numpy()

    return make_timer(predict_batch)


def _capture_graph(function: Callable[[], None]) -> Callable[[], object]:
    """Capture all of `function` as one CUDA graph, after the warm-up that capturing requires."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        function()
    return lambda: (graph.replay(), function)  # `function` keeps the graph's tensors alive.


def _synchronize_device() -> None:
    getattr(torch, DEVICE).synchronize()


def _to_device(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(DEVICE)


def _to_unit_range(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).contiguous() / 255


def _augment_batch(x: Tensor) -> Tensor:
    angle = (torch.rand(len(x), device=DEVICE) * 2 - 1) * math.radians(15)
    flip, cos, sin = torch.randn_like(angle).sign(), angle.cos(), angle.sin()
    matrix = torch.stack([cos * flip, -sin, 0 * sin, sin * flip, cos, 0 * sin], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, x.shape, align_corners=False)
    x = functional.grid_sample(x, grid, "nearest", align_corners=False)
    brightness, contrast, saturation = 0.9 + 0.2 * torch.rand(3, len(x), 1, 1, 1, device=DEVICE)
    x = torch.lerp(x.mean(1, keepdim=True), x * brightness, saturation)
    return torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast).clamp(0, 1)
