"""The "angle (max)" of Chen et al. (2024), Table II, which the paper does not define."""

import numpy as np

from sperm_core.measure.flagellum.trace import Flagellum

_MIN_CHORD_PX = 4


def is_in_view(flagellum: Flagellum, arc_px: np.ndarray) -> np.ndarray:
    """Tell what is clear of the border, which shifts and narrows a line that it cuts lengthwise."""
    return np.interp(arc_px, flagellum.arc_px, flagellum.border_distance_px) > flagellum.width_px


def max_angle_deg(
    flagellum: Flagellum, start_px: float, stop_px: float, chord_px: float
) -> float | None:
    """Find the largest turn between two chords that meet between these arc lengths."""
    chord_px = max(chord_px, _MIN_CHORD_PX)
    arc = flagellum.arc_px
    # An end is cut at any slant, so the last half width says nothing of the line's direction.
    clearance = chord_px + flagellum.width_px / 2
    start_px, stop_px = max(start_px, clearance), min(stop_px, flagellum.length_px - clearance)
    vertices = arc[(arc >= start_px) & (arc <= stop_px) & (flagellum.parts > 0)]
    corners = vertices + np.array([[-chord_px], [0], [chord_px]])
    before, at, after = flagellum.line.at(corners[:, is_in_view(flagellum, corners).all(axis=0)])
    if not len(at):
        return None
    return float(np.degrees(abs(np.angle((after - at) * np.conj(at - before))).max()))
