"""A break in a tail: a stretch of bare glass, between two stretches that are plain to see.

A gap in a mask does not show one. People leave gaps at crossings, and the engine bridges all.
"""

import cv2
import numpy as np
from scipy import ndimage

from sperm_core.geometry.curves import evenly_spaced, unit
from sperm_core.geometry.sampling import interpolate

_STEP_UM = 0.1
_ACROSS_UM = np.linspace(-1.2, 1.2, 25)
_MIDDLE = abs(_ACROSS_UM) < 0.45
_SIDES = (_ACROSS_UM < -0.75, _ACROSS_UM > 0.75)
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
    contrast, stain, noise = _along(image, points, um_per_px)
    usual = np.median(contrast)
    if usual <= _LEAST_OVER_NOISE * noise:
        return None
    longest = 0
    edges = np.flatnonzero(np.diff(contrast < usual / 2, prepend=False, append=False)).tolist()
    for run in map(slice, edges[::2], edges[1::2]):
        before, after = slice(run.start - flank, run.start), slice(run.stop, run.stop + flank)
        if before.start < 0 or after.stop > len(points):
            continue
        level = min(np.median(contrast[before]), np.median(contrast[after]))
        leaving, arriving = (points[side][-1] - points[side][0] for side in (before, after))
        is_bare = np.median(stain[run]) <= _MOST_LEFT * level
        # A trace that turns in a gap has more likely jumped to another tail.
        is_in_line = abs(np.angle(arriving * np.conj(leaving))) <= _MOST_TURN
        if is_bare and is_in_line and level >= _LEAST_FLANK * usual:
            longest = max(longest, run.stop - run.start)
    return round(longest * _STEP_UM, 1)


def _along(
    image: np.ndarray, points: np.ndarray, um_per_px: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Give the line's density over both its sides, that of any stain on or by it, and the noise."""
    grid = points + 1j * unit(np.gradient(points)) * _ACROSS_UM[:, None] / um_per_px
    strip = interpolate(image, grid, 1.0)
    light = cv2.GaussianBlur(np.log1p(strip @ np.full(3, 1 / 3, np.float32)), (0, 0), 1.2)
    darker, brighter = np.sort([light[side].mean(axis=0) for side in _SIDES], axis=0)
    middle = light[_MIDDLE].min(axis=0)
    noise = np.median(abs(brighter - ndimage.uniform_filter1d(brighter, 21)))
    # At a crossing both sides are dark, and the glass shows only further along.
    glass = np.maximum(brighter, ndimage.median_filter(brighter, round(_GLASS_UM / _STEP_UM)))
    # Where the line is outside the field, nothing says that the tail is missing.
    height, width = image.shape[:2]
    inside = (grid.real >= 0) & (grid.real < width) & (grid.imag >= 0) & (grid.imag < height)
    stain = np.where(inside.all(axis=0), glass - np.minimum(middle, darker), np.inf)
    return darker - middle, stain, float(noise)
