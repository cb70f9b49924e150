"""A field network that works at full resolution, for more than twice the time.

It is the trunk of the `attention` engine, and the network of weights that release 0.1.0 trained.
"""

import math

import torch
from torch import Tensor, nn

from sperm_core.engines.parts.maps import LEAST_STAINED, LEVELS, N_CHANNELS, PARTS
from sperm_core.engines.parts.networks.layers import UNet, both_scales, doubled, glass_logits

WIDTHS = (16, 32, 64, 96, 128)

_LEAST_LEAD = math.log((LEAST_STAINED - 1) / LEVELS / (PARTS.stop - 1))
"""Where no part's logit is this far above that of background, all together stay too unlikely."""


class FineNetwork(UNet):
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

    def stained_logits(self, density: Tensor) -> tuple[Tensor, Tensor]:
        """Do what `FieldNetwork.stained_logits` does."""
        logits = self(density[None].permute(0, 3, 1, 2))[0][0].flatten(1).T
        lead = logits[:, 1 : PARTS.stop].amax(dim=1) - logits[:, 0]
        # An overflow must not pass for glass.
        pixels = torch.nonzero(~((lead <= _LEAST_LEAD) & (lead > -math.inf)))[:, 0]
        return pixels, logits.index_select(0, pixels)
