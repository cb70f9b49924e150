"""The trunk of the small backbone: a U-Net that gives the maps of `parts` at full resolution."""

from torch import Tensor, nn

from sperm_core.engines.parts.maps import N_CHANNELS
from sperm_core.engines.parts.networks.layers import UNet, both_scales, doubled, glass_logits

WIDTHS = (16, 32, 64, 96, 128)


class Trunk(UNet):
    def __init__(self) -> None:
        super().__init__(6, WIDTHS, depths=(1, 1, 2, 2))
        self.fine_head = nn.Conv2d(WIDTHS[0], N_CHANNELS, 1)
        # Smooth maps need no fine features, and so leave those few channels to the edges.
        self.coarse_head = nn.Conv2d(WIDTHS[1], N_CHANNELS, 1)
        self.fine_head.bias = nn.Parameter(glass_logits())

    def forward(self, density: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Give the logits, and the features on the way up, from fine to coarse."""
        levels = self.levels(both_scales(density))
        return doubled(self.coarse_head(levels[1])).add_(self.fine_head(levels[0])), levels[:-1]
