"""A midpiece and tail as a tube: a centreline with a radius at each point."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sperm_core.geometry.canvas import Canvas
from sperm_core.geometry.curves import evenly_spaced, smoothed, unit

STEP_UM = 0.1
"""Between the points of a tube."""
SMOOTH_UM = 0.4
MIN_TAIL_UM = 0.5
_EDGE_LEVEL = 0.5


@dataclass(frozen=True, eq=False)
class Tube:
    points: np.ndarray
    radius_um: np.ndarray
    n_midpiece: int
    """So many of the first points are midpiece."""
    support: float = 1.0
    """The mean probability of flagellum along it, if the engine knows that."""


def axis_of(line: np.ndarray) -> np.ndarray:
    """Smooth a traced line, and space its points `STEP_UM` apart."""
    return smoothed(evenly_spaced(line, STEP_UM), SMOOTH_UM / STEP_UM)


def normals(points: np.ndarray) -> np.ndarray:
    return 1j * unit(np.gradient(points))


def edge_um(profiles: np.ndarray, across_um: np.ndarray, softness: float) -> np.ndarray:
    """Find how far out each profile stays above a half. A soft threshold gets between samples."""
    inside = np.clip(0.5 + (np.minimum.accumulate(profiles) - _EDGE_LEVEL) / softness, 0, 1)
    return np.asarray(np.trapezoid(inside, across_um, axis=0))


def running_median(values: np.ndarray, valid: np.ndarray, window_um: float) -> np.ndarray:
    """Take the running median of the valid values, and carry it across the gaps."""
    reach = round(window_um / STEP_UM / 2)
    padded = np.pad(values[valid], reach, mode="symmetric")
    medians = ndimage.median_filter(padded, 2 * reach + 1)[reach:-reach]
    return np.interp(np.arange(len(values)), np.flatnonzero(valid), medians)


def midpiece_pixels(
    canvas: Canvas, tube: Tube, min_radius_um: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows and columns that the tube's midpiece covers."""
    cut = tube.n_midpiece
    rows, columns = canvas.discs(tube.points[:cut], np.maximum(tube.radius_um[:cut], min_radius_um))
    before, last = canvas.local(tube.points[cut - 2 : cut])
    beyond = ((columns + 1j * rows) * canvas.maps.field_um_per_px - last) / unit(last - before)
    # The end is cut square, or the last disc would lengthen the midpiece by its radius.
    kept = (beyond.real <= 0) | (abs(beyond) > 1)
    return rows[kept], columns[kept]
