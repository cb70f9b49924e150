"""A second, smaller U-Net, which looks again at each head and neck."""

from itertools import pairwise

from torch import Tensor, nn

from sperm_core.engines.parts.maps import PARTS
from sperm_core.engines.parts.network import Residual, both_scales, convolution, doubled

_WIDTHS = (16, 32, 48, 64, 96)


class HeadNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        self.stem = convolution(2, _WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(convolution(fine, coarse, stride=2), Residual(coarse))
            for fine, coarse in steps
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(convolution(fine, fine) for fine, _ in steps)
        self.parts = nn.Conv2d(_WIDTHS[0], PARTS.stop, 1)
        self.is_sperm = nn.Sequential(convolution(_WIDTHS[-1], 48), nn.Conv2d(48, 1, 1))

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits of each pixel's part, and of whether each crop shows a sperm."""
        features = self.stem(both_scales(density))
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        # These cells lie on the head, whatever else the crop shows.
        is_sperm = self.is_sperm(features)[:, 0, 1:3, 1:4].mean(dim=(1, 2))
        for level in reversed(range(len(skips))):
            features = self.up[level](doubled(self.narrow[level](features)).add_(skips[level]))
        return self.parts(features), is_sperm
