"""Outlining the cytoplasm at each neck, with a small network that sees only the image."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np

from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import Part, Sperm
from sperm_core.cytoplasm.crops import Frame, cut_density, neck_frame, network_input
from sperm_core.engines.parts.runtimes.model import Network
from sperm_core.engines.parts.runtimes.onnx_runtime import load_graph

GRAPH = Path(__file__).parent / "weights" / "cytoplasm.onnx"

_LEAST_AREA_UM2 = 1.5
_LEAST_CHANCE = 0.5
"""That the surest pixel is cytoplasm."""
_WORTH_A_SECOND_LOOK = -2.0
"""A logit. Most necks are far below it, and their mirror image would change nothing."""
_STRIDE = 2
"""Pixels of a crop to one of the network's answer."""
_NOTHING = -20.0
_NECKS_AT_ONCE = 8


@cache
def _network() -> Network:
    return load_graph(GRAPH, {})


def outline_cytoplasm(sperm: dict[int, Sperm], field: StainedField) -> dict[int, Sperm]:
    """Give a mask of the droplet of each sperm that has one, whatever the engine drew there."""
    frames = [
        (key, frame) for key, cell in sperm.items() if (frame := neck_frame(cell, field.um_per_px))
    ]
    patches = {}
    for first in range(0, len(frames), _NECKS_AT_ONCE):
        batch = frames[first : first + _NECKS_AT_ONCE]
        crops = np.array([network_input(cut_density(field, frame)) for _, frame in batch])
        for (key, frame), crop, logits in zip(batch, crops, _network()(crops)[0], strict=True):
            if logits.max() < _WORTH_A_SECOND_LOOK:
                continue
            mirrored = _network()(crop[None, :, ::-1])[0][0, ::-1]
            if patch := _largest_patch((logits + mirrored) / 2, frame.scaled(_STRIDE), field):
                patches[key] = patch
    return patches


def _largest_patch(logits: np.ndarray, frame: Frame, field: StainedField) -> Sperm | None:
    chance = 1 / (1 + np.exp(-logits.max()))
    if chance < _LEAST_CHANCE:
        return None
    # Doubt whether there is a droplet lowers all its pixels alike, and must not shrink its outline.
    logits = logits - np.log(chance / (2 - chance))
    x, y, width, height = cv2.boundingRect((logits > 0).view(np.uint8))
    around = [
        (across, down, 1) for across in (x - 2, x + width + 1) for down in (y - 2, y + height + 1)
    ]
    corners = frame.affine() @ np.array(around).T
    size = field.image.shape[1::-1]
    left, top = corners.min(axis=1).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(corners.max(axis=1)).clip(0, size).astype(int).tolist()
    if left == right or top == bottom:
        return None
    to_box = frame.moved(-complex(left, top)).affine()
    fine = cv2.warpAffine(logits, to_box, (right - left, bottom - top), borderValue=[_NOTHING])
    count, pieces, stats, _ = cv2.connectedComponentsWithStats((fine > 0).view(np.uint8))
    areas_um2 = stats[1:, cv2.CC_STAT_AREA] * field.um_per_px**2
    if count == 1 or areas_um2.max() < _LEAST_AREA_UM2:
        return None
    return Sperm(top, left, (pieces == 1 + areas_um2.argmax()) * np.uint8(Part.CYTOPLASM))
