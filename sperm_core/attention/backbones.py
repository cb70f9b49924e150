"""Backbones with a feature pyramid, P2 to P5.

Fields come in at half the paper's resolution, and the stem halves them only once. So each level
has the same pixel size in µm as in the paper.
"""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

from sperm_core.segment.network import compressed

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
    "small": Widths((32, 64, 96, 128), pyramid=96, box_head=192, refinement=32),
    "resnet50": _PUBLISHED,
    "resnet101": _PUBLISHED,
}
# A sperm is up to 500 px long, and only dilation lets so shallow a network see all of it.
_SMALL_DILATIONS = ((1,), (1, 1), (1, 2, 1), (1, 2, 4, 2))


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
        self.stages = _small_stages() if backbone == "small" else _resnet_stages(backbone)
        self.fpn = FeaturePyramidNetwork(
            list(widths.stages), widths.pyramid, norm_layer=nn.BatchNorm2d
        )

    def forward(self, density: Tensor) -> dict[str, Tensor]:
        # A nucleus is 50 times as dense as a tail, so the input is compressed.
        features, levels = compressed(density), OrderedDict()
        for level, stage in enumerate(self.stages, 2):
            levels[f"P{level}"] = features = stage(features)
        return self.fpn(levels)


def _small_stages() -> nn.ModuleList:
    widths = WIDTHS["small"].stages
    return nn.ModuleList(
        nn.Sequential(
            Conv2dNormActivation(before, after, 5 if before == 3 else 3, stride=2),
            *(Residual(after, dilation) for dilation in dilations),
        )
        for before, after, dilations in zip((3, *widths), widths, _SMALL_DILATIONS, strict=False)
    )


def _resnet_stages(name: str) -> nn.ModuleList:
    net = get_model(name, weights=None, zero_init_residual=True)
    first = nn.Sequential(net.conv1, net.bn1, net.relu, net.layer1)
    return nn.ModuleList([first, net.layer2, net.layer3, net.layer4])
