"""From a rough route to the sub-pixel centreline, by Chen et al. (2024), section III-B."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg.lapack import dpbsv

from sperm_core.geometry.curves import arc_lengths, evenly_spaced, tangents, unit, xy
from sperm_core.measure.flagellum.steger import (
    centre_points,
    cross_sections,
    line_sigma_px,
    rebuild_end,
    sample,
)
from sperm_core.measure.settings import MeasureSettings

# Where Steger's point is rejected, at a kink or a crossing, the route's own stands in.
_ROUTE_WEIGHT = 0.2
_BRIDGE_WEIGHT = 0.02
_NECK_WEIGHT = 10
_NECK_WIDTHS = 1.5
_MAX_NORMAL_TILT = np.sin(np.radians(25))
_MAX_WIDTH_RATIO = 1.7
_MAX_TRIM_WIDTHS = 1.5
_THIRD_DIFFERENCE = np.array([-1.0, 3.0, -3.0, 1.0])
_MAX_SCALE_STEPS = 40


@dataclass(frozen=True, eq=False)
class Centreline:
    points: np.ndarray
    arc_px: np.ndarray
    """The distance along the line to each point."""
    core_px: tuple[float, float]
    """The same for the first and last point that was not rebuilt."""
    section_arc_px: np.ndarray
    """The same for each point that passed the outlier filter."""
    section_width_px: np.ndarray

    def at(self, arc_px: np.ndarray) -> np.ndarray:
        return np.interp(arc_px, self.arc_px, self.points)

    def enlarged(self, factor: int, origin: complex) -> "Centreline":
        """Give it in pixels that are `factor` times smaller, where its 0 lies at `origin`."""
        first, last = self.core_px
        return Centreline(
            self.points * factor + origin,
            self.arc_px * factor,
            (first * factor, last * factor),
            self.section_arc_px * factor,
            self.section_width_px * factor,
        )


def refine_route(
    image: np.ndarray,
    route: np.ndarray,
    neck: complex | None,
    width_px: float,
    smoothing_px: float,
    settings: MeasureSettings,
) -> Centreline:
    """Steger's points near the route, filtered (Eq. 5), smoothed, with the ends rebuilt.

    A `neck`, where the line is known to start, takes the place of the first end.
    """
    if neck is not None:
        # The midpiece cups the head, and a skeleton runs out into one of the cup's horns.
        is_clear = abs(route - neck) > _NECK_WIDTHS * width_px
        route = np.concatenate([[neck], route[is_clear.argmax() if is_clear.any() else -1 :]])
    step_px = max(1.0, width_px / 4)
    guide = evenly_spaced(route, step_px)
    guide = smooth(guide, scale_steps=1.5)
    points, widths, is_good = _filtered_points(image, guide, width_px, settings.edge_min_cosine)

    on_line = sample(image, guide) >= 0.5
    weights = np.where(is_good, 1, np.where(on_line, _ROUTE_WEIGHT, _BRIDGE_WEIGHT))
    core = _without_stray_ends(is_good, round(_MAX_TRIM_WIDTHS * width_px / step_px))
    if neck is not None:
        core, weights[0], is_good[0] = slice(0, core.stop), _NECK_WEIGHT, False
    points = smooth(np.where(is_good, points, guide)[core], smoothing_px / step_px, weights[core])

    def beyond(inwards: np.ndarray) -> np.ndarray:
        last_width = inwards[: max(2, round(width_px / step_px))]
        direction = complex(unit(last_width.item(0) - last_width.item(-1)))
        return rebuild_end(image, inwards[0], direction, width_px, settings.endpoint_momentum)

    before = beyond(points) if neck is None else points[:0]
    after = beyond(points[::-1])
    whole = np.concatenate([before[::-1], points, after])
    arc = arc_lengths(whole)
    core_arc = arc[len(before) : len(before) + len(points)]
    return Centreline(
        points=whole,
        arc_px=arc,
        core_px=(core_arc.item(0), core_arc.item(-1)),
        section_arc_px=core_arc[is_good[core]],
        section_width_px=widths[core][is_good[core]],
    )


def _filtered_points(
    image: np.ndarray, guide: np.ndarray, width_px: float, min_cosine: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find a centre and a width at each point of the guide, and whether they can be trusted."""
    centres = centre_points(image, guide, line_sigma_px(width_px))
    widths, cosines = cross_sections(image, centres, width_px)
    offsets, tilts = (
        np.array([centres.points - guide, tangents(guide)]) * centres.normals.conj()
    ).real
    is_good = (
        (centres.shifts_px <= 1)
        & (widths > 0)
        & (cosines >= min_cosine)
        # Two lines that cross or run side by side also have parallel edges.
        & (abs(tilts) <= _MAX_NORMAL_TILT)
        & (widths <= _MAX_WIDTH_RATIO * width_px + 1)
    )
    # Moving along the normal only keeps the points evenly spaced, as the smoother needs.
    return guide + offsets * centres.normals, widths, is_good


def _without_stray_ends(is_good: np.ndarray, max_trim: int) -> slice:
    """Drop short rejected ends. A longer run is a hook or a bulge, which must not be cut off."""
    (good,) = is_good.nonzero()
    if len(good) < 2:
        return slice(None)
    first, last = good.item(0), len(is_good) - 1 - good.item(-1)
    return slice(first * (first <= max_trim), len(is_good) - last * (last <= max_trim))


def smooth(points: np.ndarray, scale_steps: float, weights: np.ndarray | float = 1) -> np.ndarray:
    """Whittaker's smoother, for evenly spaced points with positive weights.

    It penalises third differences, that is changes of curvature, so arcs keep their radius and
    ends their bend, which a moving average would both flatten.
    """
    if len(points) < len(_THIRD_DIFFERENCE):
        return points
    # Any stiffer, and the equations lose their precision.
    bands = _penalty(len(points)) * min(scale_steps, _MAX_SCALE_STEPS) ** 6
    bands[0] += weights
    x, y = dpbsv(bands, xy((points - points[0]) * weights), lower=True)[1].T
    return points[0] + x + 1j * y


@lru_cache(maxsize=512)
def _penalty(count: int) -> np.ndarray:
    """Give the lower bands of DᵀD, where D takes the third differences of so many points."""
    bands = np.zeros((4, count), order="F")
    for band in range(4):
        products = _THIRD_DIFFERENCE[band:] * _THIRD_DIFFERENCE[: 4 - band]
        bands[band, : count - band] = np.convolve(np.ones(count - 3), products)
    return bands
