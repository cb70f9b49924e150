"""The detection branch: region proposals, and a box head that scores and corrects them."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import MultiScaleRoIAlign

from sperm_core.engines.attention.backbones import P2_STRIDE, Widths

# For P4, P5 and P6. The smallest suits a head alone, and the largest a straight tail.
_ANCHOR_SIDES_PX = ((32, 48, 68), (96, 132, 180), (240, 320, 420))
_ANCHOR_RATIOS = (0.2, 0.45, 1.0, 2.2, 5.0)
_BOX_ROI_PX = 7
_NEAR_MISSES, _NEAR_MISS_ERROR = 10, 0.12


class Detector(nn.Module):
    def __init__(self, widths: Widths) -> None:
        super().__init__()
        anchors = AnchorGenerator(_ANCHOR_SIDES_PX, (_ANCHOR_RATIOS,) * len(_ANCHOR_SIDES_PX))
        self.proposer = RegionProposalNetwork(
            anchors,
            RPNHead(widths.pyramid, anchors.num_anchors_per_location()[0], conv_depth=2),
            fg_iou_thresh=0.65,
            bg_iou_thresh=0.35,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 300, "testing": 1500},
            post_nms_top_n={"training": 150, "testing": 600},
            nms_thresh=0.75,
        )
        roi_shape = (widths.pyramid, _BOX_ROI_PX, _BOX_ROI_PX)
        self.judge = RoIHeads(
            MultiScaleRoIAlign(["P3", "P4", "P5"], _BOX_ROI_PX, 2, canonical_scale=256),
            FastRCNNConvFCHead(roi_shape, [widths.pyramid] * 3, [widths.box_head], nn.BatchNorm2d),
            FastRCNNPredictor(widths.box_head, 2),
            fg_iou_thresh=0.55,
            bg_iou_thresh=0.55,
            batch_size_per_image=96,
            positive_fraction=0.5,
            bbox_reg_weights=None,
            score_thresh=0.2,
            # The boxes of sperm that lie side by side overlap. Doubles are told by their heads.
            nms_thresh=0.65,
            detections_per_img=150,
        )

    def loss(self, levels: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        targets = [{"boxes": b, "labels": torch.ones_like(b[:, 0]).long()} for b in boxes]
        return sum(self._run(levels, targets)[1].values(), levels["P2"].new_zeros(()).float())

    def detect(self, levels: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Give each image's boxes, as left, top, right, bottom, and their falling scores."""
        return [(found["boxes"], found["scores"]) for found in self._run(levels, None)[0]]

    def _run(
        self, levels: dict[str, Tensor], targets: list[dict[str, Tensor]] | None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
        finest = levels["P2"]
        size = tuple(P2_STRIDE * side for side in finest.shape[2:])
        # torchvision reads only the shape of the images.
        images = ImageList(finest.new_empty((len(finest), 0, *size)), [size] * len(finest))
        # Half precision cannot hold a box's corner to the pixel.
        with torch.autocast(finest.device.type, enabled=False):
            maps = {name: levels[name].float() for name in ("P3", "P4", "P5")}
            coarse = {"P4": maps["P4"], "P5": maps["P5"]}
            coarse["P6"] = functional.avg_pool2d(maps["P5"], 2)
            proposals, proposal_losses = self.proposer(images, coarse, targets)
            if targets:
                each = zip(proposals, targets, strict=True)
                proposals = [torch.cat([own, _near_misses(true["boxes"])]) for own, true in each]
            found, box_losses = self.judge(maps, proposals, images.image_sizes, targets)
        return found, proposal_losses | box_losses


def _near_misses(boxes: Tensor) -> Tensor:
    """Early proposals seldom fit a sperm, which would leave the box head little to learn from."""
    copies = boxes.repeat(_NEAR_MISSES, 1)
    sides = (copies[:, 2:] - copies[:, :2]).repeat(1, 2)
    return copies + sides * (_NEAR_MISS_ERROR * torch.randn_like(copies)).clamp(-0.4, 0.4)
