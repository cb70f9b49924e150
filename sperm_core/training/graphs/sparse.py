"""The field network, rearranged to do no fine work on bare glass."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sperm_core.engines.parts.maps import N_CHANNELS, PARTS
from sperm_core.engines.parts.network import WIDTHS, PartsNetwork, compressed, doubled, to_maps
from sperm_core.engines.parts.runtimes.model import STRIDE
from sperm_core.engines.parts.runtimes.pytorch import may_be_stained

INTEGER_NODES = "/integer_"
"""How the nodes that can do with integers are named in the graph. The logits need floats."""

_BLOCK_PX, _RIM_PX = STRIDE, 2
_GLASS_LEAD = -2.75
"""Where no part's coarse logit gets this near that of background, the fine level finds nothing.
That is measured for the shipped weights, and is no law of the network."""
_SPARE_CHANNELS = 2
"""Integer kernels are several times faster on a multiple of four channels."""


class SparseFieldMapper(nn.Module):
    """Does what `FieldMapper` does. It takes over the network, whose batch norms must be folded."""

    def __init__(self, network: PartsNetwork) -> None:
        super().__init__()
        self.integer_context, self.integer_blocks = _Context(network), _Blocks(network)
        self.fine_head, self.coarse_head = network.fine_head, network.coarse_head
        self.is_own = functional.pad(torch.ones(_BLOCK_PX, _BLOCK_PX), [_RIM_PX] * 4).flatten() > 0

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        height, width = density.shape[:2]
        density = density[None].permute(0, 3, 1, 2)
        scaled = compressed(density)
        inputs = torch.cat([density, scaled, scaled[:, :_SPARE_CHANNELS]], dim=1)
        stem, context, leads = self.integer_context(inputs)

        # ONNX Runtime cannot convolve an empty batch, so the likeliest block is always taken.
        lead = leads[0].amax(dim=0)
        blocks = torch.nonzero(lead >= lead.max().clamp(max=_GLASS_LEAD))
        fine_at = _windows(blocks, _BLOCK_PX, _RIM_PX, height, width)
        coarse_at = _windows(blocks, _BLOCK_PX // 2, _RIM_PX // 2, height // 2, width // 2)
        fine, coarse = self.integer_blocks(stem, context, fine_at, coarse_at)

        logits = doubled(self.coarse_head(coarse)) + self.fine_head(fine)
        logits = logits.permute(0, 2, 3, 1).reshape(-1, N_CHANNELS)
        is_kept = may_be_stained(logits).view(-1, (_BLOCK_PX + 2 * _RIM_PX) ** 2) & self.is_own
        kept = torch.nonzero(is_kept.flatten())[:, 0]
        return fine_at.flatten()[kept], to_maps(logits.index_select(0, kept))


class _Context(nn.Module):
    """The layers that see the whole field."""

    def __init__(self, network: PartsNetwork) -> None:
        super().__init__()
        self.network = network
        stem = network.stem.get_submodule("0")
        weight = stem.get_parameter("weight")
        stem.weight = nn.Parameter(functional.pad(weight, (0, 0, 0, 0, 0, _SPARE_CHANNELS)))
        self.leads = nn.Conv2d(WIDTHS[1], PARTS.stop - 1, 1)
        logits = network.coarse_head.state_dict()
        self.leads.load_state_dict(
            {name: of[1 : PARTS.stop] - of[0] for name, of in logits.items()}
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the features of the stem and of the context, and each part's lead in each block."""
        stem = self.network.stem(inputs)
        context = self.network.context(stem)[0]
        return stem, context, functional.max_pool2d(self.leads(context), _BLOCK_PX // 2)


class _Blocks(nn.Module):
    """The last step up, in each block and its rim."""

    def __init__(self, network: PartsNetwork) -> None:
        super().__init__()
        self.narrow, self.up = network.narrow[0], network.up[0]

    def forward(
        self, stem: Tensor, context: Tensor, fine_at: Tensor, coarse_at: Tensor
    ) -> tuple[Tensor, Tensor]:
        coarse = _cut(context, WIDTHS[1], coarse_at)
        return self.up(doubled(self.narrow(coarse)) + _cut(stem, WIDTHS[0], fine_at)), coarse


def _windows(blocks: Tensor, side: int, rim: int, height: int, width: int) -> Tensor:
    """Give the flat index of each pixel in and around each block. The image's edge is repeated."""
    steps = torch.arange(-rim, side + rim)
    rows, columns = (blocks[:, axis, None] * side + steps for axis in (0, 1))
    return rows.clamp(0, height - 1)[:, :, None] * width + columns.clamp(0, width - 1)[:, None]


def _cut(image: Tensor, n_channels: int, indices: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, n_channels)[indices].permute(0, 3, 1, 2)
