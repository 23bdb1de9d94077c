"""The reference implementation: FANL and FANL-CNN in plain PyTorch.

It implements the equations with standard PyTorch modules, shares no code with the library, and
uses the parameter names of the authors' state dict.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (16, 32, 64, 128, 256)
REDUCTION_RATIOS = (4, 4, 8, 8, 16)
CONV_CLASSES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def build_mlp(in_features: int, hidden_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, hidden_features),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(hidden_features, out_features),
    )


class FusionWeights(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.feature_encoder = nn.Linear(channels, 32)
        self.stats_encoder = nn.Linear(5, 32)
        self.weight_generator = build_mlp(64, 64, 3)

    def forward(self, mean: Tensor, maximum: Tensor) -> Tensor:
        center, std = mean.mean(1), mean.std(1)
        skew = ((mean - center[:, None]) ** 3).mean(1) / (std**3 + 1e-8)
        stats = torch.stack([center, std, mean.amax(1), mean.amin(1), skew], 1)
        hidden = torch.cat(
            [self.feature_encoder((mean + maximum) / 2), self.stats_encoder(stats)], 1
        )
        return (self.weight_generator(hidden) / self.temperature.clamp(0.1, 5)).softmax(1)


class FANL(nn.Module):
    def __init__(
        self, channels: int, ratio: int, spatial: bool = True, guided: bool = False, rank: int = 2
    ) -> None:
        super().__init__()
        self.cluster_centers = nn.Parameter(torch.linspace(0, 1, 3).view(1, 1, 3))
        self.sigma_generator = nn.Sequential(
            nn.Linear(channels, channels // 4), nn.ReLU(), nn.Linear(channels // 4, 1)
        )
        self.weight_generator = FusionWeights(channels)
        self.channel_attention = build_mlp(channels, channels // ratio, channels)
        conv_class = CONV_CLASSES[rank]
        self.spatial_attention = nn.Sequential(conv_class(2, 1, 7, padding=3)) if spatial else None
        self.external_guide = nn.Sequential(conv_class(1, 1, 3, padding=1)) if guided else None

    def compute_triple(self, z: Tensor) -> Tensor:
        sigma = 0.1 + 0.4 * self.sigma_generator(z).sigmoid()[..., None]
        g = torch.exp(-((z[..., None] - self.cluster_centers) ** 2 / (2 * sigma**2)).clamp(max=10))
        mu = g / (g.sum(-1, keepdim=True) + 1e-8)
        nu = (1 - mu).clamp(min=0) ** 1.6
        pi = (1 - mu - nu).clamp(0.01, 0.98)
        return torch.stack([mu, nu, pi]) / (mu + nu + pi)

    def forward(self, x: Tensor, guide: Tensor | None = None) -> Tensor:
        spatial_axes = tuple(range(2, x.ndim))
        mean, maximum = x.mean(spatial_axes), x.amax(spatial_axes)
        mu, nu, pi = ((self.compute_triple(mean) + self.compute_triple(maximum)) / 2).mean(-1)
        alpha, beta, gamma = self.weight_generator(mean, maximum).split(1, dim=1)
        gate = self.channel_attention(alpha * mu + beta * (1 - nu) + gamma * pi).sigmoid()
        y = x * gate.view(*gate.shape, *(1 for _ in spatial_axes))
        if self.spatial_attention is not None:
            pooled = torch.cat([y.mean(1, keepdim=True), y.amax(1, keepdim=True)], 1)
            y = y * self.spatial_attention(pooled).sigmoid()
        if self.external_guide is not None and guide is not None:
            guide_map = guide.detach().mean(1, keepdim=True)
            guide_map = functional.interpolate(guide_map, x.shape[2:], mode="bilinear")
            y = y * self.external_guide(guide_map).sigmoid()
        return y + x


class FANLCNN(nn.Module):
    def __init__(self, num_classes: int = 9, attention: bool = True) -> None:
        super().__init__()
        self.attention = attention
        blocks = zip((3, *WIDTHS[:-1]), WIDTHS, REDUCTION_RATIOS, strict=True)
        for i, (in_channels, width, ratio) in enumerate(blocks, 1):
            block = nn.Sequential(
                nn.Conv2d(in_channels, width, 3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            )
            self.add_module(f"conv{i}", block.append(nn.MaxPool2d(2)) if i <= 3 else block)
            if attention:
                self.add_module(f"afanl{i}", FANL(width, ratio, spatial=i < 5, guided=i > 1))
        self.classifier = nn.Sequential(
            *(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.3)),
            *(nn.Linear(512, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2)),
            *(nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, num_classes)),
        )

    def forward(self, x: Tensor) -> Tensor:
        guide = None
        for i in range(1, 6):
            x = getattr(self, f"conv{i}")(x)
            if self.attention:
                guide = x = getattr(self, f"afanl{i}")(x, guide)
        return self.classifier(x.mean((2, 3)))
