"""A midpiece and tail as a tube: a centreline with a radius at each point."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sperm_core.geometry.canvas import Canvas
from sperm_core.geometry.curves import bell, evenly_spaced, mirrored, running_median, smoothed, unit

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


def edge_um(profiles: np.ndarray, step_um: float, softness: float) -> np.ndarray:
    """Find how far out each profile stays above a half. A soft threshold gets between samples."""
    lowest = profiles.copy()
    # Row by row, this is several times as fast as `np.minimum.accumulate`.
    for inner, outer in pairwise(lowest):
        np.minimum(inner, outer, out=outer)
    inside = (lowest * (1 / softness) + (0.5 - _EDGE_LEVEL / softness)).clip(0, 1)
    return (inside.sum(axis=0) - (inside[0] + inside[-1]) / 2) * step_um


def usual_of(values: np.ndarray, valid: np.ndarray, window_um: float) -> np.ndarray:
    """Take the running median of the valid values, and carry it across the gaps."""
    medians = running_median(values[valid], round(window_um / STEP_UM / 2))
    return np.interp(np.arange(len(values)), valid.nonzero()[0], medians)


def running_mean(values: np.ndarray, sigma_um: float) -> np.ndarray:
    """Blur values along a tube by a Gaussian."""
    reach = round(4 * sigma_um / STEP_UM)
    return np.correlate(mirrored(values, reach), bell(sigma_um / STEP_UM, reach))


def midpiece_pixels(canvas: Canvas, tube: Tube, min_radius_um: float = 0) -> np.ndarray:
    """Give the flat index of each pixel that the tube's midpiece covers."""
    cut = tube.n_midpiece
    pixels = canvas.discs(tube.points[:cut], np.maximum(tube.radius_um[:cut], min_radius_um))
    rows, columns = np.divmod(pixels, canvas.shape[1])
    before, last = canvas.local(tube.points[cut - 2 : cut]).tolist()
    beyond = ((columns + 1j * rows) * canvas.maps.field_um_per_px - last) * (
        1 / unit(last - before)
    )
    # The end is cut square, or the last disc would lengthen the midpiece by its radius.
    return pixels[(beyond.real <= 0) | (abs(beyond) > 1)]
