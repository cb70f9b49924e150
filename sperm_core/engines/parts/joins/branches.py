"""Stretches of centreline that meet no other, and so belong to one tail or to a bundle."""

from itertools import pairwise

import cv2
import numpy as np
from skimage.morphology import skeletonize

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.maps import CENTRELINE, LEVELS, PartMaps
from sperm_core.geometry.curves import evenly_spaced, smoothed, unit

STEP_UM = 0.2
"""Between the points of a branch."""
_MIN_RIDGE = 0.12
_MIN_BRANCH_UM = 0.5
_MIN_EVIDENCE_UM = 0.15
"""Length times height above `_MIN_RIDGE`. Dirt makes many short, faint ridges."""
_KINK_UM = 0.8
_KINK_ANGLE = np.radians(45)
_JUNCTION_UM = 0.3
"""A skeleton bends towards a junction, so this much is removed around each."""


def find_branches(maps: PartMaps) -> list[np.ndarray]:
    um_per_px = maps.um_per_px
    ridge = maps.channels[CENTRELINE].sum(axis=0, dtype=np.int16) / np.float32(LEVELS)
    skeleton = skeletonize(_crests(maps, ridge)).view(np.uint8)
    junctions = ((_neighbours(skeleton) > 2) & (skeleton > 0)).view(np.uint8)
    size = 2 * max(1, round(_JUNCTION_UM / um_per_px)) + 1
    skeleton[
        cv2.dilate(junctions, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))) > 0
    ] = 0
    is_end = _neighbours(skeleton) == 1

    outlines, nesting = cv2.findContours(skeleton, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    branches = []
    for number, outline in enumerate(outlines):
        is_hole = nesting[0, number, 3] >= 0
        if is_hole or len(outline) * um_per_px < 2 * _MIN_BRANCH_UM:
            continue
        # The outline of a line runs there and back. That of a ring has no ends, and is kept whole.
        x, y = outline[:, 0].T
        ends = np.flatnonzero(is_end[y, x])
        points = (x + 1j * y)[slice(ends[0], ends[1] + 1) if len(ends) > 1 else slice(None)]
        if (ridge[y, x] - _MIN_RIDGE).mean() * len(points) * um_per_px >= _MIN_EVIDENCE_UM:
            curve = evenly_spaced(smoothed(points * um_per_px, 0.25 / um_per_px), STEP_UM)
            branches += _cut_at_kinks(curve)
    return branches


def _cut_at_kinks(curve: np.ndarray) -> list[np.ndarray]:
    """Cut at each kink, which may be where the ends of two tails meet."""
    reach = round(_KINK_UM / STEP_UM)
    chords = unit(curve[reach:] - curve[:-reach])
    turns = abs(np.angle(chords[reach:] / chords[:-reach]))
    if turns.max(initial=0) < _KINK_ANGLE:
        return [curve]
    # Importing scipy.signal for its find_peaks would take each worker as long as two fields.
    inner = turns[1:-1]
    peaks = 1 + np.flatnonzero((inner > turns[:-2]) & (inner > turns[2:]) & (inner >= _KINK_ANGLE))
    cuts: list[int] = []
    for cut in reach + peaks[np.argsort(-turns[peaks])]:
        if all(abs(cut - sharper) >= 2 * reach for sharper in cuts):
            cuts.append(cut)
    cuts.sort()
    return [curve[first : last + 1] for first, last in pairwise([0, *cuts, len(curve) - 1])]


def _crests(maps: PartMaps, ridge: np.ndarray) -> np.ndarray:
    ridge = cv2.GaussianBlur(ridge, (0, 0), 0.07 / maps.um_per_px)
    # Only crests count, so that two tails side by side keep a valley between them.
    crest = ridge > cv2.GaussianBlur(ridge, (0, 0), 0.2 / maps.um_per_px)
    head = maps.channels[1 : Part.MIDPIECE].sum(axis=0, dtype=np.int8) > LEVELS // 2
    return crest & (ridge > _MIN_RIDGE) & ~head


def _neighbours(skeleton: np.ndarray) -> np.ndarray:
    around = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.float32)
    return cv2.filter2D(skeleton, -1, around, borderType=cv2.BORDER_CONSTANT)
