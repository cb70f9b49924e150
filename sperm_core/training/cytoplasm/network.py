"""A very small U-Net. From a crop it gives the logit of cytoplasm, at half the crop's size."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from sperm_core.cytoplasm.crops import SHAPE

_WIDTHS = (16, 32, 48)


def _layer(before: int, after: int, stride: int = 1) -> nn.Sequential:
    # An even kernel keeps the coarser grid centred, so that mirroring shifts nothing.
    convolution = nn.Conv2d(before, after, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class CytoplasmNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        self.stem = _layer(2, _WIDTHS[0], stride=2)
        # Only this sperm's droplet counts, so the network must know where in the crop it looks.
        self.place = nn.Parameter(torch.zeros(_WIDTHS[0], SHAPE[0] // 2, SHAPE[1] // 2))
        self.down = nn.ModuleList(
            nn.Sequential(_layer(fine, coarse, stride=2), _layer(coarse, coarse))
            for fine, coarse in steps
        )
        self.middle = _layer(_WIDTHS[-1], _WIDTHS[-1])
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(_layer(fine, fine) for fine, _ in steps)
        self.logit = nn.Conv2d(_WIDTHS[0], 1, 1)
        nn.init.constant_(self.logit.bias, -4)  # type: ignore[arg-type]

    def forward(self, crops: Tensor) -> Tensor:
        features = self.stem(crops) + self.place
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        features = features + self.middle(features)
        for level in reversed(range(len(skips))):
            coarse = nn.functional.interpolate(self.narrow[level](features), scale_factor=2.0)
            features = self.up[level](coarse + skips[level])
        return self.logit(features)[:, 0]
