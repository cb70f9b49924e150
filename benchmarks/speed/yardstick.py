"""The unit of speed: one pass of Mask R-CNN, which Chen et al.'s network contains."""

import statistics
import time

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

_DETECTIONS = 8


@torch.inference_mode()
def yardstick_s(device: str = "cpu", repeats: int = 3) -> float:
    """The median time for a field of 1280 x 1024 px, in float32 with random weights."""
    torch.manual_seed(0)
    network = maskrcnn_resnet50_fpn(
        weights=None,
        weights_backbone=None,
        min_size=1024,  # or the field would be shrunk first
        box_score_thresh=0,
        box_detections_per_img=_DETECTIONS,
    )
    network.eval().to(device)
    field, seconds = torch.rand(3, 1024, 1280, device=device), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        (found,) = network([field])
        assert len(found["masks"].cpu()) == _DETECTIONS
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
