"""A small U-Net (Ronneberger et al. 2015) from optical density to the channels of `PartMaps`."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sperm_core.engines.parts.maps import FLOW, HEAD_CORE, N_CHANNELS, PARTS

WIDTHS = (16, 32, 64, 96, 128)

_TAIL_DENSITY = 0.04


def convolution(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, padding=(size - 1) // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.change = convolution(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.change(features)


class PartsNetwork(nn.Module):
    """Most of its work is at coarse scales, where context is cheap."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(pairwise(WIDTHS))
        self.stem = convolution(6, WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(
                convolution(fine, coarse, stride=2),
                *(Residual(coarse) for _ in range(1 if coarse < 96 else 2)),
            )
            for fine, coarse in steps
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(convolution(fine, fine) for fine, _ in steps)
        self.fine_head = nn.Conv2d(WIDTHS[0], N_CHANNELS, 1)
        # Smooth maps need no fine features, and so leave those few channels to the edges.
        self.coarse_head = nn.Conv2d(WIDTHS[1], N_CHANNELS, 1)
        # Start from "all glass", which is nearly true.
        prior = torch.full((N_CHANNELS,), -4.0)
        prior[0], prior[FLOW] = 0, 0
        self.fine_head.bias = nn.Parameter(prior)

    def forward(self, density: Tensor) -> Tensor:
        """Logits, from a batch x 3 x height x width of optical density."""
        return self.decode(density)[0]

    def decode(self, density: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the features on the way up, from fine to coarse."""
        stem = self.stem(both_scales(density))
        coarse = self.context(stem)
        fine = self.up[0](doubled(self.narrow[0](coarse[0])).add_(stem))
        return doubled(self.coarse_head(coarse[0])).add_(self.fine_head(fine)), [fine, *coarse[:-1]]

    def context(self, features: Tensor) -> list[Tensor]:
        """Give the features at half the resolution and below, from those of the stem."""
        levels = []
        for down in self.down:
            features = down(features)
            levels.append(features)
        for level in reversed(range(1, len(levels))):
            widened = doubled(self.narrow[level](levels[level]))
            levels[level - 1] = self.up[level](widened.add_(levels[level - 1]))
        return levels


def both_scales(density: Tensor) -> Tensor:
    """Add a compressed copy. A nucleus is 50 times as dense as a tail: one copy suits each."""
    return torch.cat([density, compressed(density)], dim=1)


def compressed(density: Tensor) -> Tensor:
    """Half the asinh of the density, counted in tails. PyTorch's own asinh is slow on a CPU."""
    tails = density / _TAIL_DENSITY
    return (tails.abs() + (tails * tails + 1).sqrt()).log() * (tails.sign() / 2)


def doubled(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2, mode="bilinear")


def to_maps(logits: Tensor) -> Tensor:
    """Probabilities, and a flow no longer than 1 in x and y."""
    return torch.cat(
        [
            logits[:, PARTS].softmax(dim=1),
            logits[:, HEAD_CORE : FLOW.start].sigmoid(),
            logits[:, FLOW].clamp(-1, 1),
        ],
        dim=1,
    )
