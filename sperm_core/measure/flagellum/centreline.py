"""From a rough route to the sub-pixel centreline, by Chen et al. (2024), section III-B."""

from dataclasses import dataclass

import numpy as np

from sperm_core.geometry.curves import arc_lengths, evenly_spaced, unit
from sperm_core.measure.curves import sample, smooth
from sperm_core.measure.flagellum.endpoints import rebuild_end
from sperm_core.measure.flagellum.steger import centre_points, cross_sections, line_sigma_px
from sperm_core.measure.settings import MeasureSettings

# Where Steger's point is rejected, at a kink or a crossing, the route's own stands in.
_ROUTE_WEIGHT = 0.2
_BRIDGE_WEIGHT = 0.02
_NECK_WEIGHT = 10
_NECK_WIDTHS = 1.5
_MAX_NORMAL_TILT = np.radians(25)
_MAX_WIDTH_RATIO = 1.7
_MAX_TRIM_WIDTHS = 1.5
_MIN_SMOOTHING_PX = 2.0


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


def refine_route(
    image: np.ndarray,
    route: np.ndarray,
    neck: complex | None,
    width_px: float,
    um_per_px: float,
    settings: MeasureSettings,
) -> Centreline:
    """Steger's points near the route, filtered (Eq. 5), smoothed, with the ends rebuilt.

    A `neck`, where the line is known to start, takes the place of the first end.
    """
    if neck is not None:
        # The midpiece cups the head, and a skeleton runs out into one of the cup's horns.
        is_clear = abs(route - neck) > _NECK_WIDTHS * width_px
        route = np.append(neck, route[is_clear.argmax() if is_clear.any() else -1 :])
    step_px = max(1.0, width_px / 4)
    guide = evenly_spaced(route, step_px)
    guide = smooth(guide, np.ones(len(guide)), scale_steps=1.5)
    points, widths, is_good = _filtered_points(image, guide, width_px, settings.edge_min_cosine)

    on_line = sample(image, guide[None])[0] >= 0.5
    weights = np.where(is_good, 1, np.where(on_line, _ROUTE_WEIGHT, _BRIDGE_WEIGHT))
    core = _without_stray_ends(is_good, round(_MAX_TRIM_WIDTHS * width_px / step_px))
    if neck is not None:
        core, weights[0], is_good[0] = slice(0, core.stop), _NECK_WEIGHT, False
    scale_px = max(settings.smoothing_um / um_per_px, _MIN_SMOOTHING_PX)
    points = smooth(np.where(is_good, points, guide)[core], weights[core], scale_px / step_px)

    def beyond(inwards: np.ndarray) -> np.ndarray:
        last_width = inwards[: max(2, round(width_px / step_px))]
        direction = complex(unit(last_width[0] - last_width[-1]))
        return rebuild_end(image, inwards[0], direction, width_px, settings.endpoint_momentum)

    before = beyond(points) if neck is None else points[:0]
    after = beyond(points[::-1])
    whole = np.concatenate([before[::-1], points, after])
    arc = arc_lengths(whole)
    core_arc = arc[len(before) : len(before) + len(points)]
    return Centreline(
        points=whole,
        arc_px=arc,
        core_px=(core_arc[0], core_arc[-1]),
        section_arc_px=core_arc[is_good[core]],
        section_width_px=widths[core][is_good[core]],
    )


def _filtered_points(
    image: np.ndarray, guide: np.ndarray, width_px: float, min_cosine: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find a centre and a width at each point of the guide, and whether they can be trusted."""
    sigma_px = line_sigma_px(width_px)
    # The first pass finds the pixel that the ridge runs through, the second the place within it.
    centres = centre_points(image, centre_points(image, guide, sigma_px).points, sigma_px)
    widths, cosines = cross_sections(image, centres, width_px)
    offsets = (centres.points - guide) / centres.normals
    tilt = abs((centres.normals / unit(np.gradient(guide))).real)
    is_good = (
        (centres.shifts_px <= 1)
        & (widths > 0)
        & (cosines >= min_cosine)
        # Two lines that cross or run side by side also have parallel edges.
        & (tilt <= np.sin(_MAX_NORMAL_TILT))
        & (widths <= _MAX_WIDTH_RATIO * width_px + 1)
    )
    # Moving along the normal only keeps the points evenly spaced, as the smoother needs.
    return guide + offsets.real * centres.normals, widths, is_good


def _without_stray_ends(is_good: np.ndarray, max_trim: int) -> slice:
    """Drop short rejected ends. A longer run is a hook or a bulge, which must not be cut off."""
    good = np.flatnonzero(is_good)
    if len(good) < 2:
        return slice(None)
    first, last = good[0], len(is_good) - 1 - good[-1]
    return slice(first * (first <= max_trim), len(is_good) - last * (last <= max_trim))
