"""SAM's masks of a field of any size."""

from collections.abc import Iterator
from itertools import product

import cv2
import numpy as np
from segment_anything import SamAutomaticMaskGenerator
from segment_anything.modeling import Sam
from segment_anything.utils.amg import rle_to_mask

from sperm_core.engines.speheatal.enhance import UM_PER_PX, without_holes
from sperm_core.engines.speheatal.sam.prompts import PROMPTS
from sperm_core.engines.speheatal.sorting import Mask

# SAM scales any image to one size. Between these sides, a head looks to it as in the paper.
_MIN_SIDE_PX, _MAX_SIDE_PX = 720, 864
_OVERLAP_PX = round(10 / UM_PER_PX)
"""More than a head's length, so that each head is whole in some tile."""
_POINTS_PER_BATCH = 4
_MAX_VACUOLE_UM2 = 2.0


def sam_masks(sam: Sam, enhanced: np.ndarray, prompts: str) -> list[Mask]:
    """Find SAM's masks. They may overlap, and one may hold another."""
    masks = []
    for rows, columns in product(*map(_spans, enhanced.shape[:2])):
        for region, quality in _regions(sam, enhanced[rows, columns], prompts):
            left, top, width, height = cv2.boundingRect(region)
            inside = region[top : top + height, left : left + width] > 0
            top, left = top + rows.start, left + columns.start
            box = slice(top, top + height), slice(left, left + width)
            if not any(map(_is_cut, box, (rows, columns), enhanced.shape)):
                masks.append(Mask(box, without_holes(inside, _MAX_VACUOLE_UM2), quality))
    return masks


def _spans(length: int) -> list[slice]:
    count = max(1, int(np.ceil((length - _OVERLAP_PX) / (_MAX_SIDE_PX - _OVERLAP_PX))))
    cuts = np.linspace(0, length - _OVERLAP_PX, count + 1).astype(int).tolist()
    return [slice(cuts[i], cuts[i + 1] + _OVERLAP_PX) for i in range(count)]


def _is_cut(span: slice, tile: slice, length: int) -> bool:
    """Tell whether a mask is cut by the edge of a tile that is not the edge of the field."""
    return 0 < tile.start >= span.start - 1 or length > tile.stop <= span.stop + 1


def _regions(sam: Sam, tile: np.ndarray, prompts: str) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the largest connected part of each mask, and its quality."""
    height, width = tile.shape[:2]
    margin = _MIN_SIDE_PX - width if max(height, width) < _MIN_SIDE_PX else 0
    padded = np.pad(tile, ((0, 0), (0, margin), (0, 0)), constant_values=255)
    points = PROMPTS[prompts](padded)
    if not len(points):
        return
    generator = SamAutomaticMaskGenerator(
        sam,
        points_per_side=None,
        point_grids=[points],
        points_per_batch=_POINTS_PER_BATCH,
        output_mode="uncompressed_rle",
    )
    for found in generator.generate(padded):
        whole = np.ascontiguousarray(rle_to_mask(found["segmentation"])[:, :width], np.uint8)
        count, parts, stats, _ = cv2.connectedComponentsWithStats(whole)
        if count > 1:
            largest = 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
            yield (parts == largest).view(np.uint8), found["predicted_iou"]
