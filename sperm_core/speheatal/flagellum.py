"""The width of a spliced tail and of its midpiece, from the stain across them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sperm_core.curves import unit
from sperm_core.speheatal.enhance import UM_PER_PX
from sperm_core.untangle.con2dis.restore import GAMMA_UM
from sperm_core.untangle.curves import evenly_spaced, smoothed
from sperm_core.untangle.sampling import interpolate

_STEP_UM = 0.1
_SMOOTH_UM = 0.4
_ACROSS_UM = np.arange(0, 0.8, 0.04)
_EDGE_LEVEL = 0.5
_MIN_RADIUS_UM = 0.12
_WIDTH_WINDOW_UM = 6.0
_MIDPIECE_WINDOW_UM = 1.5
_MIDPIECE_UM = 4.0
"""The WHO manual's median. Stain and width taper so evenly that no step in them marks the end."""
_MIN_TAIL_UM = 0.5


@dataclass(frozen=True, eq=False)
class Flagellum:
    points: np.ndarray
    radius_um: np.ndarray
    n_midpiece: int
    """So many of the first points are midpiece."""


def restore_flagellum(stain: np.ndarray, line: np.ndarray) -> Flagellum | None:
    """Eq. 8 takes the foreground within γ of `line`. Its edge is where the stain falls to half.

    A running median keeps dirt and crossing tails from widening it. None if nothing is stained.
    """
    points = smoothed(evenly_spaced(line, _STEP_UM), _SMOOTH_UM / _STEP_UM)
    normal = 1j * unit(np.gradient(points))
    left, right = (
        interpolate(stain, points + side * normal * _ACROSS_UM[:, None], UM_PER_PX)
        for side in (1, -1)
    )
    seen = left[0] > 0
    if not seen.any():
        return None
    peak = np.maximum(left[:4], right[:4]).max(axis=0) + 1e-6
    radius = (_edge_um(left / peak) + _edge_um(right / peak)) / 2
    has_tail = len(points) * _STEP_UM > _MIDPIECE_UM + _MIN_TAIL_UM
    n_midpiece = round(_MIDPIECE_UM / _STEP_UM) if has_tail else len(points)
    steady = np.minimum(_bridged(radius, seen, _WIDTH_WINDOW_UM, n_midpiece), GAMMA_UM)
    # γ would hide every thick midpiece.
    steady[:n_midpiece] = _bridged(radius, seen, _MIDPIECE_WINDOW_UM)[:n_midpiece]
    radius = np.maximum(ndimage.gaussian_filter1d(steady, 2), _MIN_RADIUS_UM)
    return Flagellum(points, radius, n_midpiece)


def _edge_um(profiles: np.ndarray) -> np.ndarray:
    """How far out each profile stays above the level. A soft threshold gets between samples."""
    inside = np.clip(0.5 + (np.minimum.accumulate(profiles) - _EDGE_LEVEL) / 0.2, 0, 1)
    return np.asarray(np.trapezoid(inside, _ACROSS_UM, axis=0))


def _bridged(values: np.ndarray, seen: np.ndarray, window_um: float, start: int = 0) -> np.ndarray:
    """A running median of what is seen from `start` on, carried across the gaps."""
    index = np.flatnonzero(seen)
    index = index[index >= min(start, index[-1])]
    reach = round(window_um / _STEP_UM / 2)
    padded = np.pad(values[index], reach, mode="symmetric")
    medians = ndimage.median_filter(padded, 2 * reach + 1)[reach:-reach]
    return np.interp(np.arange(len(values)), index, medians)
