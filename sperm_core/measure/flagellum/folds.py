"""Where a tail comes back to itself: a loop at its tip or its neck, or a hairpin."""

from typing import Any

import cv2
import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.geometry.curves import even_steps, unit, xy
from sperm_core.measure.flagellum.trace import Flagellum
from sperm_core.measure.head.head import Head

_STEP_UM = 0.25
_TOUCH_UM = 0.9
"""Between two centrelines. Masks stop a little short of where a tail merges with itself."""
_SHORT_UM, _SHORT_REACH_UM = 26.0, 2.5
"""A flagellum so short that curls back this near to itself was lost in its own coil."""
_MOST_OPENING = 0.36
"""From tip to loop, over the loop's length. Two thirds of a circle have 0.41."""
_LEAST_LOOP_UM = 3.5
_LEAST_TURN_TO_HEAD = np.radians(150)
_LIMB_UM = 3.0
_LEAST_STRAIGHTNESS = 0.94
"""Chord over arc. The sides of a round loop less than 5 µm across fall short of it."""
_OPPOSITE = float(np.cos(np.radians(150)))
_WIDEST_FOLD_UM = 5.0
_LEAST_HAIRPIN_UM = 18.0
"""A tail folded once is longer than this. One that folds within it goes round and round."""
_LEAST_STALK_UM = 10.0
_WIDEST_EYE = 0.55
"""Width over length."""
_RING_REACH_UM, _RING_AT_NECK_UM = 10.0, 1.5
_LEAST_EYE_UM, _TAIL_WIDTH_UM = 0.6, 0.5
_RING_SHARE = 0.6
"""Of the eye's outline. A midpiece that only lies along its head encloses a sliver with less."""


def fold_columns(
    flagellum: Flagellum, head: Head | None, um_per_px: float
) -> tuple[dict[str, Any], bool]:
    """Measure the tail's end loop or narrowest fold, and tell whether its tip lies on the sperm.

    A narrow loop on a long stalk is the eye of a hairpin, whose limbs have merged in the stalk.
    """
    arc_px = even_steps(0, flagellum.length_px, _STEP_UM / um_per_px)
    points = flagellum.line.at(arc_px) * um_per_px
    in_view = flagellum.is_in_view(arc_px)
    # A fold that turns inside the midpiece is a bent midpiece.
    turns_in_tail = arc_px >= flagellum.junction_px - _LIMB_UM / um_per_px
    gap_um = _fold_gap_um(points, in_view & turns_in_tail)
    start = _loop_start(points, head, um_per_px) if in_view[-1] else None
    if start is None and gap_um and in_view[-1] and len(points) * _STEP_UM < _LEAST_HAIRPIN_UM:
        start = 0
    if start is None:
        return {"tail_fold_gap_um": gap_um}, False
    width_um, length_um = sorted(cv2.minAreaRect(xy(points[start:], np.float32))[1])
    if start * _STEP_UM >= _LEAST_STALK_UM and width_um <= _WIDEST_EYE * length_um:
        return {"tail_fold_gap_um": min(width_um, gap_um or width_um)}, True
    loop_um = float(arc_px[-1] - arc_px[start]) * um_per_px
    return {"tail_fold_gap_um": gap_um, "tail_loop_um": loop_um}, True


def _loop_start(points: np.ndarray, head: Head | None, um_per_px: float) -> int | None:
    """Find the point that the tip has come back to. That is the neck, if it lies on the head."""
    behind_um = np.arange(len(points))[::-1] * _STEP_UM
    reach_um = _SHORT_REACH_UM if behind_um[0] < _SHORT_UM else _TOUCH_UM
    to_tip_um = abs(points - points[-1])
    closes = (behind_um >= _LEAST_LOOP_UM) & (
        to_tip_um <= np.minimum(reach_um, _MOST_OPENING * behind_um)
    )
    if closes.any():
        return int(np.where(closes, to_tip_um, np.inf).argmin())
    if head is None or head.distance_px(points[-1:] / um_per_px)[0] * um_per_px > reach_um:
        return None
    heading = np.unwrap(np.angle(np.diff(points)))
    return 0 if np.ptp(heading) >= _LEAST_TURN_TO_HEAD else None


def _fold_gap_um(points: np.ndarray, in_view: np.ndarray) -> float | None:
    """Find the two straight stretches that run nearest each other in opposite directions."""
    steps = round(_LIMB_UM / _STEP_UM)
    starts, ends = points[:-steps], points[steps:]
    is_limb = abs(ends - starts) >= _LEAST_STRAIGHTNESS * _LIMB_UM
    (limbs,) = (is_limb & in_view[:-steps] & in_view[steps:]).nonzero()
    heading = xy(unit((ends - starts)[limbs]), np.float32)
    if not (is_opposite := heading.dot(heading.T.copy()) <= _OPPOSITE).any():
        return None
    out, back = (limbs[side] for side in is_opposite.nonzero())
    apart_um = np.maximum(abs(starts[out] - ends[back]), abs(starts[back] - ends[out]))
    gap_um = float(apart_um[back - out >= steps].min(initial=np.inf))
    return gap_um if gap_um <= _WIDEST_FOLD_UM else None


def neck_loop_um(sperm: Sperm, head: Head, um_per_px: float) -> float | None:
    """Measure round the smallest ring that the flagellum makes at the head.

    No line can be traced through a coil whose turns lie on each other, but its eye shows.
    """
    reach = round(_RING_REACH_UM / um_per_px)
    row, column = round(head.centre.imag) - sperm.top, round(head.centre.real) - sperm.left
    top, left = max(0, row - reach), max(0, column - reach)
    window = sperm.parts[top : row + reach, left : column + reach]
    outlines, nesting = cv2.findContours(window, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    loops_um = []
    for outline, (*_, parent) in zip(outlines, nesting[0].tolist(), strict=True):
        if parent < 0 or min(cv2.minAreaRect(outline)[1]) * um_per_px < _LEAST_EYE_UM:
            continue
        x, y = outline[:, 0].T
        to_head_px = head.distance_px(x + 1j * y + complex(left + sperm.left, top + sperm.top))
        is_flagellum = window[y, x] >= Part.MIDPIECE
        if to_head_px.min() * um_per_px <= _RING_AT_NECK_UM and is_flagellum.mean() >= _RING_SHARE:
            # The centreline lies half a tail's width outside the eye.
            loops_um.append(cv2.arcLength(outline, True) * um_per_px + np.pi * _TAIL_WIDTH_UM)
    return min(loops_um, default=None)
