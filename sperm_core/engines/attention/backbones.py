"""Backbones with a feature pyramid, P2 to P5.

Fields come in at half the paper's resolution, and the stem halves them only once. So each level
has the same pixel size in µm as in the paper.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import get_model
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

from sperm_core.engines.attention.trunk import WIDTHS as TRUNK_WIDTHS
from sperm_core.engines.attention.trunk import Trunk
from sperm_core.engines.parts.maps import N_CHANNELS
from sperm_core.engines.parts.networks.layers import compressed, to_maps

P2_STRIDE = 2
STRIDE = 32
"""Of the coarsest map. The sides of an input are multiples of this."""


@dataclass(frozen=True)
class Widths:
    stages: tuple[int, ...]
    pyramid: int
    box_head: int
    refinement: int


_PUBLISHED = Widths((256, 512, 1024, 2048), pyramid=256, box_head=1024, refinement=64)
WIDTHS = {
    "small": Widths((48, 80, 112, 80), pyramid=32, box_head=192, refinement=16),
    "resnet50": _PUBLISHED,
    "resnet101": _PUBLISHED,
}
# A sperm is up to 500 px long, and only dilation lets so shallow a network see all of it.
_CONTEXT_DILATIONS = (1, 2, 4, 6, 1)


class Residual(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            Conv2dNormActivation(width, width, dilation=dilation),
            Conv2dNormActivation(width, width, activation_layer=None),
        )

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.change(features)).relu()


class Pyramid(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        widths = WIDTHS[backbone]
        self.body = _SmallBackbone() if backbone == "small" else _ResNet(backbone)
        self.fpn = FeaturePyramidNetwork(
            list(widths.stages), widths.pyramid, norm_layer=nn.BatchNorm2d
        )
        if backbone == "small":
            # Smoothing the two finest levels would double the cost of training.
            self.fpn.layer_blocks[0] = self.fpn.layer_blocks[1] = nn.Identity()

    def forward(self, density: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict(zip(("P2", "P3", "P4", "P5"), self.body(density), strict=True)))


class _SmallBackbone(nn.Module):
    """A trained `Trunk`, which stays as it is, and more context at the coarsest level."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = Trunk()
        context = WIDTHS["small"].stages[-1]
        self.context = nn.Sequential(
            Conv2dNormActivation(TRUNK_WIDTHS[-2] + N_CHANNELS, context, stride=2),
            *(Residual(context, dilation) for dilation in _CONTEXT_DILATIONS),
        )

    def forward(self, density: Tensor) -> list[Tensor]:
        with torch.no_grad():
            logits, decoded = self.trunk.eval()(density)
            pixels = functional.avg_pool2d(logits, 2).permute(0, 2, 3, 1)
            maps, levels = (
                3 * to_maps(pixels.flatten(0, 2)).view(pixels.shape).permute(0, 3, 1, 2),
                [],
            )
            maps[:, 0] = 3 - maps[:, 0]
            for features in decoded[1:]:
                levels.append(torch.cat([features, maps], dim=1))
                # Tails are thin, so their share of a coarser pixel is ever smaller.
                maps = 1.4 * functional.avg_pool2d(maps, 2)
        return [*levels, self.context(levels[-1])]


class _ResNet(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        net = get_model(name, weights=None, zero_init_residual=True)
        first = nn.Sequential(net.conv1, net.bn1, net.relu, net.layer1)
        self.stages = nn.ModuleList([first, net.layer2, net.layer3, net.layer4])

    def forward(self, density: Tensor) -> list[Tensor]:
        return list(
            accumulate(self.stages, lambda x, stage: stage(x), initial=compressed(density))
        )[1:]
