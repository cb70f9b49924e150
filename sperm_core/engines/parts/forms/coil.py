"""A tail that is coiled so tightly beside its head that no route runs through it."""

import cv2
import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.engines.parts.maps import PartMaps
from sperm_core.geometry.canvas import Canvas
from sperm_core.geometry.curves import from_xy
from sperm_core.geometry.tubes import STEP_UM, Tube
from sperm_core.untangle.heads import Head

_LONGEST_STUMP_UM = 12.0
_REACH_UM = 10.0
"""From the head's centre. What goes on further is a tail that passes by."""
_LEVEL = 0.15
_MOST_GAP_UM = 1.5
_LEAST_AREA_UM2 = 6.0
_LEAST_BREADTH_UM = 2.5
_LEAST_FILL = 0.6


def find_coil(maps: PartMaps, flagellum: np.ndarray, head: Head, tube: Tube | None) -> Sperm | None:
    """Draw the round tangle of flagellum that lies against a head with at most a stump."""
    if tube is not None and len(tube.points) * STEP_UM > _LONGEST_STUMP_UM:
        return None
    canvas = Canvas.around(maps, np.array([head.centre]), _REACH_UM)
    stained = canvas.upsample(flagellum[canvas.map_box()]) > _LEVEL
    pieces = cv2.connectedComponents(stained.view(np.uint8))[1]
    um_per_px = maps.field_um_per_px
    areas_um2 = np.bincount(pieces[stained], minlength=1) * um_per_px**2
    areas_um2[pieces[[0, -1]]] = areas_um2[pieces[:, [0, -1]]] = 0
    corner = head.centre - canvas.local(np.array([head.centre]))[0]
    for number in np.flatnonzero(areas_um2 >= _LEAST_AREA_UM2):
        piece = pieces == number
        points = from_xy(cv2.findNonZero(piece.view(np.uint8))) * um_per_px + corner
        gap_um = (abs(points - head.centre) - abs(head.rim(points) - head.centre)).min()
        to_stump_um = 0 if tube is None else abs(points - tube.points[-1]).min()
        if max(gap_um, to_stump_um) <= _MOST_GAP_UM and _is_round(piece, um_per_px):
            return Sperm.cropped(piece * np.uint8(Part.TAIL), canvas.top, canvas.left)
    return None


def _is_round(piece: np.ndarray, um_per_px: float) -> bool:
    """Tell a ring or a tangle from a stump, which is narrow, and from a curve, which is open."""
    outline = cv2.findContours(piece.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0][0]
    breadth_um = min(cv2.minAreaRect(outline)[1]) * um_per_px
    solid = cv2.fillPoly(np.zeros(piece.shape, np.uint8), [outline], 1)
    fill = np.count_nonzero(solid) / cv2.contourArea(cv2.convexHull(outline))
    return bool(breadth_um >= _LEAST_BREADTH_UM and fill >= _LEAST_FILL)
