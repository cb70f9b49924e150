"""A break in a tail: a stretch of bare glass, between two stretches that are plain to see.

A gap in a mask does not show one. People leave gaps at crossings, and the engine bridges all.
"""

import cmath

import cv2
import numpy as np

from sperm_core.base.lit_area import edge_distance_px
from sperm_core.geometry.curves import evenly_spaced, median, running_median, tangents
from sperm_core.geometry.sampling import across, grey_at

_STEP_UM = 0.1
_ACROSS_UM = np.linspace(-1.2, 1.2, 25)
_MIDDLE, _SIDES = slice(8, 17), (slice(5), slice(-5, None))
"""Within 0.4 µm of the line, and from 0.8 µm on."""
_GLASS_UM = 14.0
_FLANK_UM = 3.0
_MOST_LEFT = 0.2
"""In a break, this share of the flanks' density is left at most."""
_LEAST_FLANK = 0.6
"""As a share of the tail's median density: a tail that fades towards its tip is not broken."""
_LEAST_OVER_NOISE = 7
_MOST_TURN = np.radians(60)


def tail_break_um(image: np.ndarray, centreline: np.ndarray, um_per_px: float) -> float | None:
    """Measure the longest break along points x + iy in an RGB image. None if none would show."""
    points = evenly_spaced(centreline, _STEP_UM / um_per_px)
    flank = round(_FLANK_UM / _STEP_UM)
    if len(points) <= 2 * flank:
        return None
    grid = across(points, 1j * tangents(points), _ACROSS_UM / um_per_px)
    light = cv2.GaussianBlur(np.log(grey_at(image, grid) + 1), (9, 9), 1.2)
    left, right = (light[side].sum(axis=0) / len(light[side]) for side in _SIDES)
    darker, brighter = np.minimum(left, right), np.maximum(left, right)
    middle = light[_MIDDLE].min(axis=0)
    contrast = darker - middle
    usual = median(contrast)
    noise = median(
        abs(brighter - cv2.blur(brighter[None], (21, 1), borderType=cv2.BORDER_REFLECT)[0])
    )
    if usual <= _LEAST_OVER_NOISE * noise:
        return None

    longest, is_faint = 0, contrast < usual / 2
    edges = [0] * int(is_faint[0]) + ((is_faint[1:] != is_faint[:-1]).nonzero()[0] + 1).tolist()
    for run in map(slice, edges[::2], edges[1::2]):
        before, after = slice(run.start - flank, run.start), slice(run.stop, run.stop + flank)
        if before.start < 0 or after.stop > len(points) or run.stop - run.start <= longest:
            continue
        level = min(median(contrast[before]), median(contrast[after]))
        # The stain on or by the line is at least its contrast, which costs less to look at.
        if level < _LEAST_FLANK * usual or median(contrast[run]) > _MOST_LEFT * level:
            continue
        # At a crossing both sides are dark, and the glass shows only further along.
        glass = np.maximum(brighter, running_median(brighter, round(_GLASS_UM / _STEP_UM / 2)))
        # Where the line is outside the field, nothing says that the tail is missing.
        inside = (edge_distance_px(grid[:, run], image.shape[:2]) >= 0).all(axis=0)
        stain = np.where(inside, (glass - np.minimum(middle, darker))[run], np.inf)
        leaving, arriving = (points[side][-1] - points[side][0] for side in (before, after))
        # A trace that turns in a gap has more likely jumped to another tail.
        is_in_line = abs(cmath.phase(arriving * leaving.conjugate())) <= _MOST_TURN
        if is_in_line and median(stain) <= _MOST_LEFT * level:
            longest = run.stop - run.start
    return round(longest * _STEP_UM, 1)
