"""Running the network over a field of any size: a mask for each box that it detects."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sperm_core.attention.backbones import P2_STRIDE, STRIDE
from sperm_core.attention.model import SHIPPED_WEIGHTS, Model, cached_model
from sperm_core.attention.network import reprojected
from sperm_core.layers import to_layers
from sperm_core.preprocess.illumination import optical_density
from sperm_core.resample import resize, scaled_shape
from sperm_core.segment.settings import SegmentSettings
from sperm_core.segmentation import Segmentation, StainedField
from sperm_core.sperm import HEAD, Part, Sperm

_TILE_MARGIN_PX = 16 * STRIDE
"""A whole sperm, so that one whose head is in a tile is seen to its tip."""
_CONTEXT_PX = 40
"""How far beyond its box a mask may be refined."""


def check(settings: SegmentSettings, device: str) -> None:
    _model(settings, device)


def segment(
    fields: Sequence[StainedField], settings: SegmentSettings, device: str
) -> list[Segmentation]:
    """The channels are label layers, and the details score each mask."""
    model = _model(settings, device)
    # A GPU's shorter floats would now and then pick another box, and so another tail.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        return [_segment_field(model, field, settings) for field in fields]


def _model(settings: SegmentSettings, device: str) -> Model:
    return cached_model(Path(settings.weights or SHIPPED_WEIGHTS), device)


def _segment_field(model: Model, field: StainedField, settings: SegmentSettings) -> Segmentation:
    shape = field.image.shape[:2]
    height, width = scaled_shape(shape, field.um_per_px, model.um_per_px)
    density = optical_density(resize(field.image, (height, width)), field.glass)
    density = np.pad(density, ((0, -height % STRIDE), (0, -width % STRIDE), (0, 0)))
    zoom, tile_px = np.divide(shape, (height, width)), settings.tile_px

    masks, scores = [], []
    for tile in product(range(0, height, tile_px), range(0, width, tile_px)):
        origin = np.maximum(np.array(tile) - _TILE_MARGIN_PX, 0)
        side = -(-(np.array(tile) + tile_px + _TILE_MARGIN_PX - origin) // STRIDE) * STRIDE
        seen = density[origin[0] :, origin[1] :][: side[0], : side[1]]
        seen = np.pad(seen, ((0, -seen.shape[0] % STRIDE), (0, -seen.shape[1] % STRIDE), (0, 0)))
        for score, corner, chances in _detections(model, seen, settings.refine):
            mask = _at_field_size(chances, origin + corner, zoom, shape)
            if mask and mask.mask(*HEAD).any():
                head = np.argwhere(mask.mask(*HEAD)).mean(axis=0) + np.array([mask.top, mask.left])
                # A head on a seam may be kept twice. Doubles are dropped in untangling.
                if (abs(head / zoom - tile - tile_px / 2) <= tile_px / 2 + STRIDE).all():
                    masks.append(mask)
                    scores.append({"box": score, **_certainties(chances)})
    return Segmentation(to_layers(masks, shape), shape, field.um_per_px, {"scores": scores})


@torch.inference_mode()
def _detections(
    model: Model, density: np.ndarray, refine: bool
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Each box's score, the corner of a window around it, and each part's probability there."""
    network = model.network
    levels = network.pyramid(torch.from_numpy(density)[None].permute(0, 3, 1, 2).to(model.device))
    ((boxes, scores),) = network.detector.detect(levels)
    p2, fused = levels["P2"].contiguous(), network.fused(levels)
    for box, score in zip(boxes[:, None], scores.tolist(), strict=True):
        preliminary = network.preliminary(p2, [box])
        reach = box[0] + box.new_tensor([-1, -1, 1, 1]) * _CONTEXT_PX
        left, top, right, bottom = (reach / P2_STRIDE).clamp(min=0).long().tolist()
        window = fused[:, :, top:bottom, left:right]
        inside = box - P2_STRIDE * box.new_tensor([left, top, left, top])
        if refine:
            logits = network.part_branch(network.attended(preliminary, inside, window))
            chances = at_input_size(logits).softmax(dim=1)[:, 1:]
        else:
            height, width = (P2_STRIDE * side for side in window.shape[2:])
            chances = reprojected(preliminary, inside, (height, width))
        yield score, P2_STRIDE * np.array([top, left]), chances[0].cpu().numpy()


def at_input_size(logits: Tensor) -> Tensor:
    return functional.interpolate(logits.float(), scale_factor=P2_STRIDE, mode="bilinear")


def _at_field_size(
    chances: np.ndarray, corner: np.ndarray, zoom: np.ndarray, shape: tuple[int, ...]
) -> Sperm | None:
    first = np.ceil(corner * zoom).astype(int)
    size = np.minimum(((corner + chances.shape[1:]) * zoom).astype(int), shape) - first
    if size.min() <= 0:
        return None
    y, x = (first + 0.5) / zoom - 0.5 - corner
    to_window = np.array([[1 / zoom[1], 0, x], [0, 1 / zoom[0], y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    parts = np.stack([cv2.warpAffine(one, to_window, size[::-1], flags=flags) for one in chances])
    inside = parts.sum(axis=0) > 0.5
    if not inside.any():
        return None
    mask = np.zeros(size, np.uint8)
    mask[inside] = parts[:, inside].argmax(axis=0) + 1
    return Sperm.cropped(mask, *first.tolist())


def _certainties(chances: np.ndarray) -> dict[str, float]:
    """1 where every pixel is surely in or surely out, and less as the network hesitates."""
    head, flagellum = (one.sum(axis=0) for one in np.split(chances, [Part.MIDPIECE - 1]))
    return {
        name: float(((chance**2).sum() + 1) / (chance[chance > 0.05].sum() + 1))
        for name, chance in (("head", head), ("tail", flagellum))
    }
