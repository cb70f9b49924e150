"""Detect, segment within each box, then refine through attention: Chen et al., Fig. 3."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Conv2dNormActivation, roi_align

from sperm_core.base.sperm import LEARNED_PARTS, Shape
from sperm_core.engines.attention.backbones import P2_STRIDE, WIDTHS, Pyramid, Residual
from sperm_core.engines.attention.detector import Detector

N_CLASSES = len(LEARNED_PARTS) + 1
_MASK_ROI_PX = 40


class AttentionNetwork(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.backbone = backbone
        widths = WIDTHS[backbone]
        wide, narrow = widths.pyramid, widths.refinement
        self.pyramid = Pyramid(backbone)
        self.detector = Detector(widths)
        self.parser = nn.Sequential(
            Conv2dNormActivation(wide + 2, wide),
            *(Residual(wide, dilation) for dilation in (2, 4, 8, 12)),
            nn.Conv2d(wide, 4 * N_CLASSES, 1),
            nn.PixelShuffle(2),
        )
        self.attend = nn.Conv2d(len(LEARNED_PARTS), narrow, 1)
        # Start by passing features where the preliminary mask is, and few elsewhere.
        nn.init.normal_(self.attend.weight, 3, 3)
        self.attend.bias = nn.Parameter(torch.full((narrow,), -2.0))
        self.fusers = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for _ in widths.stages)
        self.part_branch = _dilated(narrow, (1, 2, 1, 2), N_CLASSES)
        self.edge_branch = _dilated(narrow, (1, 2), 1)

    def preliminary(self, p2: Tensor, boxes: list[Tensor]) -> Tensor:
        """Predict logits of background and each part, on a square grid over each box."""
        crops = roi_align(p2, boxes, _MASK_ROI_PX, 1 / P2_STRIDE, sampling_ratio=2, aligned=True)
        # Of the sperm in a box, its own is the one that reaches all four sides.
        steps = torch.linspace(-1, 1, _MASK_ROI_PX, device=crops.device, dtype=crops.dtype)
        places = torch.stack(torch.meshgrid(steps, steps, indexing="ij"))
        crops = torch.cat([crops, places.expand(len(crops), -1, -1, -1)], dim=1)
        return self.parser(crops.contiguous(memory_format=torch.channels_last))

    def fused(self, levels: dict[str, Tensor]) -> Tensor:
        """Eq. 2. Convolving each level before it is enlarged gives the same sum for less."""
        finest, *others = (
            fuser(level) for fuser, level in zip(self.fusers, levels.values(), strict=True)
        )
        for other in others:
            finest = finest + functional.interpolate(other, finest.shape[2:], mode="bilinear")
        return finest

    def attended(self, masks: Tensor, fused: Tensor) -> Tensor:
        """Eq. 1, and the product in Eq. 3, for `reprojected` masks."""
        attention = self.attend(masks.contiguous(memory_format=torch.channels_last)).sigmoid()
        return attention * fused.to(attention.dtype)


def reprojected(preliminary: Tensor, boxes: Tensor, shape: Shape) -> Tensor:
    """Put each part's probability back where its box lies on a canvas. It is 0 outside the box."""
    y, x = (torch.arange(side, device=boxes.device) + 0.5 for side in shape)
    pixels = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)
    corner, far_corner = boxes[:, None, None].chunk(2, dim=-1)
    grid = 2 * (pixels - corner) / (far_corner - corner) - 1
    parts = preliminary.float().softmax(dim=1)[:, 1:]
    return functional.grid_sample(parts, grid, align_corners=False)


def _dilated(width: int, dilations: tuple[int, ...], n_outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(Conv2dNormActivation(width, width, dilation=dilation) for dilation in dilations),
        nn.Conv2d(width, n_outputs, 1),
    )
