"""From a traced centreline to a tube: centred on the maps, with a width and a midpiece."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sperm_core.curves import unit
from sperm_core.segment.maps import PartMaps
from sperm_core.sperm import Part
from sperm_core.untangle.curves import evenly_spaced, smoothed
from sperm_core.untangle.heads import Head
from sperm_core.untangle.sampling import border_distance_um, channels_at, interpolate

_STEP_UM = 0.1
_ACROSS_UM = np.arange(0, 0.9, 0.05)
_EDGE_LEVEL = 0.5
_MIN_RADIUS_UM = 0.14
_USUAL_RADIUS_UM = 0.23
_WIDTH_WINDOW_UM = 8.0
_SMOOTH_UM = 0.4
_BORDER_REACH_UM = 0.8
_TIP_LEVEL = 0.55
_MAX_TRIM_UM = 4.0
_GRAZING_UM = 0.5
_MIDPIECE_LEVEL = 0.4
_MIN_MIDPIECE_EVIDENCE_UM = 0.05
_USUAL_MIDPIECE_UM = 4.2
_PULL_TO_USUAL = 0.2
"""It moves the midpiece's end only through a stretch where the maps are undecided."""
_MIN_TAIL_UM = 0.5
_MAX_MIDPIECE_UM = 12.0


@dataclass(frozen=True, eq=False)
class Tube:
    points: np.ndarray
    radius_um: np.ndarray
    n_midpiece: int
    """So many of the first points are midpiece."""
    support: float
    """The mean probability of flagellum along it."""


def fit_tube(maps: PartMaps, flagellum: np.ndarray, head: Head, line: np.ndarray) -> Tube | None:
    """`flagellum` is the map of its probability, and `line` runs from neck to tip.

    None if too little of the line is left to call it a tail.
    """
    if not len(line):
        return None
    points = smoothed(evenly_spaced(line, _STEP_UM), _SMOOTH_UM / _STEP_UM)
    points = _without_faded_end(maps, flagellum, points)
    if len(points) * _STEP_UM < _MIN_TAIL_UM:
        return None
    normal = 1j * unit(np.gradient(points))
    left, right = (_edge_um(maps, flagellum, points, side * normal) for side in (1, -1))
    n_midpiece = _midpiece_end(maps, points)

    # Where another tail or dirt touches this one, or it fades, its edges say nothing of its width.
    measured = (left + right) / 2
    seen = interpolate(flagellum, points, maps.um_per_px)
    radius = _steady(measured, seen > 0.5, n_midpiece)
    clean = (seen > 0.5) & (measured < 1.25 * radius)
    shift = ndimage.gaussian_filter1d(np.where(clean, (left - right) / 2, 0), _SMOOTH_UM / _STEP_UM)
    points = points + shift * normal

    # The neck starts inside the head, so that no gap is left between the two.
    neck = evenly_spaced(np.array([head.centre, points[0]]), _STEP_UM)[:-1]
    neck = neck[-max(1, round(head.half_length_um / 2 / _STEP_UM)) :]
    way_out = _way_out(maps, points)
    if n_midpiece and (len(points) - n_midpiece) * _STEP_UM < _MIN_TAIL_UM:
        # What follows is too short to be called a tail.
        n_midpiece = len(points) + len(way_out)
    return Tube(
        np.concatenate([neck, points, way_out]),
        np.pad(radius, (len(neck), len(way_out)), mode="edge"),
        n_midpiece and n_midpiece + len(neck),
        float(seen.mean()),
    )


def _without_faded_end(maps: PartMaps, flagellum: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A route ends where a piece does, which may be well into the haze beyond the tip."""
    if border_distance_um(maps, points[-1]) < _GRAZING_UM:
        return points
    last = points[::-1][: min(len(points) - 2, round(_MAX_TRIM_UM / _STEP_UM))]
    fading = np.cumsum(_TIP_LEVEL - interpolate(flagellum, last, maps.um_per_px))
    return points[: len(points) - np.argmax(np.append(0, fading))]


def _edge_um(
    maps: PartMaps, flagellum: np.ndarray, points: np.ndarray, normal: np.ndarray
) -> np.ndarray:
    """How far along each normal the flagellum reaches."""
    profile = interpolate(flagellum, points + normal * _ACROSS_UM[:, None], maps.um_per_px)
    # A soft threshold puts the edge between two samples.
    inside = np.clip(0.5 + (np.minimum.accumulate(profile) - _EDGE_LEVEL) / 0.3, 0, 1)
    return np.asarray(np.trapezoid(inside, _ACROSS_UM, axis=0))


def _steady(radius_um: np.ndarray, valid: np.ndarray, n_midpiece: int) -> np.ndarray:
    """A running median along the tail. The midpiece, whose bulges are graded, keeps its own."""
    index = np.arange(len(radius_um))
    steady = np.full(len(index), _USUAL_RADIUS_UM)
    tail = valid & (index >= n_midpiece)
    if tail.any():
        window = 2 * round(_WIDTH_WINDOW_UM / _STEP_UM / 2) + 1
        padded = np.pad(radius_um[tail], window // 2, mode="symmetric")
        medians = ndimage.median_filter(padded, window)[window // 2 : -(window // 2)]
        steady = np.interp(index, index[tail], medians)
    steady[:n_midpiece] = np.where(valid, radius_um, steady)[:n_midpiece]
    return np.maximum(ndimage.gaussian_filter1d(steady, 2), _MIN_RADIUS_UM)


def _midpiece_end(maps: PartMaps, points: np.ndarray) -> int:
    """The one cut that best parts midpiece before it from tail after it."""
    seen = channels_at(maps, points[: round(_MAX_MIDPIECE_UM / _STEP_UM)])
    lead = (1 - _MIDPIECE_LEVEL) * seen[Part.MIDPIECE] - _MIDPIECE_LEVEL * seen[Part.TAIL]
    evidence = np.cumsum(lead) * _STEP_UM
    if evidence.max() < _MIN_MIDPIECE_EVIDENCE_UM:
        return 0
    unusual = abs(np.arange(len(lead)) * _STEP_UM - _USUAL_MIDPIECE_UM)
    return max(2, 1 + int(np.argmax(evidence - _PULL_TO_USUAL * unusual)))


def _way_out(maps: PartMaps, points: np.ndarray) -> np.ndarray:
    """Points from the tip to the border, if the tail is heading out of the field."""
    tip = points[-1]
    heading = unit(tip - points[-min(len(points), round(1 / _STEP_UM))])
    ahead = tip + heading * np.arange(_STEP_UM, 4.0, _STEP_UM)
    if border_distance_um(maps, tip) < _GRAZING_UM:
        # A tail that grazes the border is lost before its centre gets there.
        beside = tip + 0.1 * 1j ** np.arange(4)
        heading = unit(heading + 1j ** np.argmin(border_distance_um(maps, beside)))
        ahead = tip + heading * np.arange(_STEP_UM, 4.0, _STEP_UM)
    inside = border_distance_um(maps, ahead) > -maps.um_per_px
    unseen = 1 - channels_at(maps, ahead[inside])[0]
    leaves = not inside.all() and unseen.sum() * _STEP_UM < _BORDER_REACH_UM
    return ahead[inside & leaves]
