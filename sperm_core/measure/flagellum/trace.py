"""Tracing midpiece and tail as one line, so that either may cross the other."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.geometry.curves import unit
from sperm_core.measure.curves import even_steps
from sperm_core.measure.flagellum.centreline import Centreline, refine_route
from sperm_core.measure.flagellum.route import Terrain, find_route
from sperm_core.measure.flagellum.steger import margin_px
from sperm_core.measure.head.head import Head
from sperm_core.measure.settings import MeasureSettings

_CLUMP_MIN_WIDTH_UM = 1.2
_CLUMP_MAX_ASPECT = 6
_PINHOLE_SQUARE_WIDTHS = 0.1
# Enough that a route starts at the neck even if the tail's tip lies against the head.
_TAIL_START_COST_UM = 5.0
_HEAD_DISTANCE_COST = 5.0
_NECK_REACH_WIDTHS = 3
_CROSSING_WIDTHS = 3
_MIN_LENGTH_PX = 5
# A skeleton has 0.9 pixels per pixel of length, on average over directions.
_LENGTH_PER_SKELETON_PX = 1.11


@dataclass(frozen=True, eq=False)
class Flagellum:
    """Arc lengths count from the neck, and points are in the field's pixels."""

    line: Centreline
    width_px: float
    junction_px: float
    """The arc length at which the tail starts."""
    arc_px: np.ndarray
    """Even steps of about a pixel, for the two arrays below."""
    parts: np.ndarray
    """The part under the line; 0 in a gap."""
    border_distance_px: np.ndarray
    untraced_px: np.ndarray
    """For each `Part`, the length of skeleton that the line does not follow."""
    side_branches_px: float
    """The part of that which forks off, as opposed to loose pieces."""

    @property
    def length_px(self) -> float:
        return float(self.arc_px[-1])

    def length_where(self, chosen: np.ndarray) -> float:
        """Measure the length of line over which a test of `parts` or `border_distance_px` holds."""
        return float(chosen.sum() * self.arc_px[1])


def ribbon_size_px(mask: np.ndarray) -> tuple[float, float]:
    """Give the length and width of the rectangle with a uint8 mask's area and perimeter."""
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    # Summing pixel steps overstates a length by 5.5%, and cuts the corners.
    half_perimeter = (sum(cv2.arcLength(contour, True) for contour in contours) / 1.055 + 4) / 2
    area = cv2.countNonZero(mask)
    width = (half_perimeter - max(half_perimeter**2 - 4 * area, 0) ** 0.5) / 2
    return area / width, width


def is_clump(mask: np.ndarray, um_per_px: float) -> bool:
    """Tell whether a mask is a blob with no line in it, as a tightly coiled tail is."""
    length, width = ribbon_size_px(mask)
    return width * um_per_px > _CLUMP_MIN_WIDTH_UM and length < _CLUMP_MAX_ASPECT * width


def trace_flagellum(
    sperm: Sperm,
    mask: np.ndarray,
    head: Head | None,
    to_edge_px: Callable[[np.ndarray], np.ndarray],
    um_per_px: float,
    settings: MeasureSettings,
) -> Flagellum | None:
    """Trace the line through `mask`, a uint8 image of the sperm's box. None if there is none."""
    width_px = max(1.0, ribbon_size_px(mask)[1])
    pad = margin_px(width_px)
    corner = complex(sperm.left - pad, sperm.top - pad)
    mask = cv2.copyMakeBorder(mask, *[pad] * 4, cv2.BORDER_CONSTANT)
    _fill_pinholes(mask, _PINHOLE_SQUARE_WIDTHS * width_px**2)
    terrain = Terrain(
        start_cost_px=lambda ends: _start_costs_px(sperm, head, ends + corner, um_per_px),
        border_distance_px=lambda ends: to_edge_px(ends + corner),
        max_gap_px=settings.max_gap_um / um_per_px,
    )
    route = find_route(mask, width_px, terrain)
    if route is None:
        return None
    neck = _find_neck(sperm, head, route.points[0] + corner, width_px) if head else None
    start = None if neck is None else neck - corner
    line = refine_route(mask.astype(np.float32), route.points, start, width_px, um_per_px, settings)
    line = replace(line, points=line.points + corner)
    if line.arc_px[-1] < max(2 * width_px, _MIN_LENGTH_PX):
        return None

    arc = even_steps(0, line.arc_px[-1], 1.0)
    points = line.at(arc)
    parts = _parts_at(sperm, points)
    junction_px = _junction_px(parts, arc)
    unused = _parts_at(sperm, np.concatenate([[], *(b.points for b in route.unused)]) + corner)
    untraced_px = np.bincount(unused, minlength=len(Part) + 1) * _LENGTH_PER_SKELETON_PX
    # A tail may cross its midpiece, but a line that runs along it has gone astray.
    late_midpiece_px = np.count_nonzero(parts[arc > junction_px] == Part.MIDPIECE)
    untraced_px[Part.MIDPIECE] += max(0, late_midpiece_px - _CROSSING_WIDTHS * width_px)
    side_branches = [branch for branch in route.unused if any(branch.at_junction)]
    return Flagellum(
        line=line,
        width_px=width_px,
        junction_px=junction_px,
        arc_px=arc,
        parts=parts,
        border_distance_px=to_edge_px(points),
        untraced_px=untraced_px,
        side_branches_px=sum(len(branch.points) for branch in side_branches)
        * _LENGTH_PER_SKELETON_PX,
    )


def _fill_pinholes(mask: np.ndarray, max_area_px: float) -> None:
    contours, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for contour, (*_, parent) in zip(contours, tree[0], strict=True):
        if parent >= 0 and cv2.contourArea(contour) <= max_area_px:
            cv2.drawContours(mask, [contour], 0, 1, cv2.FILLED)


def _parts_at(sperm: Sperm, points: np.ndarray) -> np.ndarray:
    rows = np.rint(points.imag).astype(int) - sperm.top
    columns = np.rint(points.real).astype(int) - sperm.left
    height, width = sperm.parts.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return sperm.parts[rows * inside, columns * inside] * inside


def _start_costs_px(
    sperm: Sperm, head: Head | None, ends: np.ndarray, um_per_px: float
) -> np.ndarray:
    costs = (_parts_at(sperm, ends) != Part.MIDPIECE) * _TAIL_START_COST_UM / um_per_px
    return costs + _HEAD_DISTANCE_COST * head.distance_px(ends) if head else costs


def _find_neck(sperm: Sperm, head: Head, near: complex, width_px: float) -> complex | None:
    """Find the middle of where the flagellum touches the head, if it does so near this point."""
    rim = head.rim()
    rim = rim[abs(rim - near) <= _NECK_REACH_WIDTHS * width_px]
    contact = rim[_parts_at(sperm, rim) >= Part.MIDPIECE]
    if not len(contact):
        return None
    # The rim lies a pixel outside the head, on average.
    middle = contact.mean()
    return complex(middle + unit(head.centre - middle))


def _junction_px(parts: np.ndarray, arc_px: np.ndarray) -> float:
    """Find the cut that leaves most midpiece before it and most tail after it."""
    votes = (parts == Part.MIDPIECE).astype(int) - (parts == Part.TAIL)
    agreement = np.concatenate([[0], np.cumsum(votes)])
    best = np.flatnonzero(agreement == agreement.max())
    if best[0] == 0:
        return 0.0
    if best[-1] == len(parts):
        return float(arc_px[-1])
    return float(((best[0] + best[-1]) / 2 - 0.5) * arc_px[1])
