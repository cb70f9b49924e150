"""The head network: a second, smaller U-Net, which looks again at each head and neck."""

from torch import Tensor, nn

from sperm_core.engines.parts.maps import PARTS
from sperm_core.engines.parts.networks.layers import UNet, both_scales, convolution

_WIDTHS = (16, 32, 48, 64, 96)


class HeadNetwork(UNet):
    def __init__(self) -> None:
        super().__init__(2, _WIDTHS, depths=(1, 1, 1, 1))
        self.parts = nn.Conv2d(_WIDTHS[0], PARTS.stop, 1)
        self.is_sperm = nn.Sequential(convolution(_WIDTHS[-1], 48), nn.Conv2d(48, 1, 1))

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits of each pixel's part, and of whether each crop shows a sperm."""
        finest, *_, coarsest = self.levels(both_scales(density))
        # These cells lie on the head, whatever else the crop shows.
        return self.parts(finest), self.is_sperm(coarsest)[:, 0, 1:3, 1:4].mean(dim=(1, 2))
