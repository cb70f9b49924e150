"""The field network: from optical density to the channels of `PartMaps`.

It takes each 2 x 2 pixels as one cell, since few channels at full resolution are slow on a CPU.
A last step works out the maps of a cell's four pixels, and is skipped on bare glass.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sperm_core.engines.parts.maps import CELL_PX, N_CHANNELS
from sperm_core.engines.parts.networks.layers import UNet, glass_logits

_WIDTHS, _DEPTHS, _HIDDEN = (32, 64, 96, 128), (1, 2, 2), 96
_PER_CELL = CELL_PX**2
_TAIL_DENSITY = 0.03
_SURELY_GLASS = -1.5
"""A logit of `is_stained`."""


class FieldNetwork(UNet):
    def __init__(self) -> None:
        super().__init__(3 * _PER_CELL, _WIDTHS, _DEPTHS)
        self.is_stained = nn.Conv2d(_WIDTHS[0], 1, 1)
        self.hidden = nn.Linear(_WIDTHS[0], _HIDDEN)
        self.logits = nn.Linear(_HIDDEN, _PER_CELL * N_CHANNELS)
        self.logits.bias = nn.Parameter(glass_logits().repeat(_PER_CELL))

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits of each pixel's maps, and of each cell holding any stained pixel."""
        cells = self._cells(density.permute(0, 2, 3, 1))
        logits = self._read(cells.permute(0, 2, 3, 1)).unflatten(3, (CELL_PX, -1)).transpose(2, 3)
        logits = logits.reshape(len(density), *density.shape[2:], N_CHANNELS)
        return logits.permute(0, 3, 1, 2), self.is_stained(cells)

    def stained_logits(self, density: Tensor, reads_all: bool = False) -> tuple[Tensor, Tensor]:
        """Give the flat indices of the cells that may be stained, and their pixels' logits.

        `density` is fields x height x width x 3. With `reads_all`, the glass is worked out too.
        Then no layer's shape, and so no rounding, depends on what the other fields show.
        """
        cells = self._cells(density)
        odds = self.is_stained(cells).flatten()
        # An overflow must not pass for glass.
        chosen = torch.nonzero(~((odds <= _SURELY_GLASS) & (odds > -math.inf)))[:, 0]
        features = cells.permute(0, 2, 3, 1).reshape(-1, _WIDTHS[0])
        if reads_all:
            logits = self._read(features).index_select(0, chosen)
        else:
            logits = self._read(features.index_select(0, chosen))
        return chosen, logits.reshape(-1, N_CHANNELS)

    def _cells(self, density: Tensor) -> Tensor:
        """Give each cell's features, from a batch x height x width x 3."""
        # A nucleus is 50 times as dense as a tail. On this scale, eight bits hold both.
        scaled = density / (density.abs() + _TAIL_DENSITY).sqrt()
        n_fields, height, width, _ = density.shape
        shape = n_fields, height // CELL_PX, CELL_PX, width // CELL_PX, 3 * CELL_PX
        # In ONNX Runtime this takes half the time of a transposition.
        cells = torch.cat(scaled.reshape(shape).unbind(2), dim=3)
        return self.levels(cells.permute(0, 3, 1, 2))[0]

    def _read(self, features: Tensor) -> Tensor:
        return self.logits(functional.relu(self.hidden(features)))
