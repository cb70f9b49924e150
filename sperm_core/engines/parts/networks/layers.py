"""What the networks are built of."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sperm_core.engines.parts.maps import FLOW, HEAD_CORE, N_CHANNELS, PARTS

_TAIL_DENSITY = 0.04


class UNet(nn.Module):
    """The body of a U-Net (Ronneberger et al. 2015). Each level has half the side of the last."""

    def __init__(self, n_inputs: int, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = convolution(n_inputs, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(
                convolution(fine, coarse, stride=2), *(Residual(coarse) for _ in range(depth))
            )
            for (fine, coarse), depth in zip(steps, depths, strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(convolution(fine, fine) for fine, _ in steps)

    def levels(self, inputs: Tensor) -> list[Tensor]:
        """Give the features on the way up, from fine to coarse."""
        levels = [self.stem(inputs)]
        for down in self.down:
            levels.append(down(levels[-1]))
        for level in reversed(range(len(self.up))):
            widened = doubled(self.narrow[level](levels[level + 1]))
            levels[level] = self.up[level](widened.add_(levels[level]))
        return levels


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.change = convolution(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.change(features)


def convolution(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, padding=(size - 1) // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


def both_scales(density: Tensor) -> Tensor:
    """Add a compressed copy. A nucleus is 50 times as dense as a tail: one copy suits each."""
    return torch.cat([density, compressed(density)], dim=1)


def compressed(density: Tensor) -> Tensor:
    """Give half the asinh of the density, counted in tails. PyTorch's asinh is slow on a CPU."""
    tails = density / _TAIL_DENSITY
    return (tails.abs() + (tails * tails + 1).sqrt()).log() * (tails.sign() / 2)


def doubled(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2, mode="bilinear")


def glass_logits() -> Tensor:
    """Give the logits of bare glass. Training starts from them, since they are nearly true."""
    logits = torch.full((N_CHANNELS,), -4.0)
    logits[0], logits[FLOW] = 0, 0
    return logits


def softmax(logits: Tensor) -> Tensor:
    """Take it over the channels. ONNX Runtime's own takes four times as long over so few."""
    odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return odds / odds.sum(dim=1, keepdim=True)


def to_maps(logits: Tensor) -> Tensor:
    """Turn logits into probabilities, and a flow no longer than 1 in x and y."""
    return torch.cat(
        [
            softmax(logits[:, PARTS]),
            logits[:, HEAD_CORE : FLOW.start].sigmoid(),
            logits[:, FLOW].clamp(-1, 1),
        ],
        dim=1,
    )
