"""The tail's length, width and curvature, read from its centreline."""

import math
from typing import Any

import numpy as np

from sperm_core.base.sperm import Part
from sperm_core.geometry.curves import even_steps
from sperm_core.measure.flagellum.centreline import smooth
from sperm_core.measure.flagellum.trace import Flagellum
from sperm_core.measure.settings import MeasureSettings

_STEP_UM = 0.5
_WHOLE_UM, _END_PIECE_UM = 20.0, 4.5
"""A whole tail ends in a thin, limp piece. That lies any way, and a kink in it is no defect."""
_MIN_SECTIONS = 3
_MIN_LENGTH_WIDTHS = 2
_MIN_CLUMP_UM2 = 2.5
_MIN_CLUMP_SHARE = 0.15


def tail_columns(
    flagellum: Flagellum, um_per_px: float, settings: MeasureSettings
) -> dict[str, Any]:
    """Measure what is seen of the tail, if it is a line. Chen et al. (2024), section III-B."""
    line, start, stop = flagellum.line, flagellum.junction_px, flagellum.length_px
    sections = (line.section_arc_px > start) & flagellum.is_in_view(line.section_arc_px)
    if (
        np.count_nonzero(sections) < _MIN_SECTIONS
        or stop - start < _MIN_LENGTH_WIDTHS * flagellum.width_px
    ):
        return {}
    section_arc = line.section_arc_px[sections]
    widths_um = line.section_width_px[sections] * um_per_px

    width_um = float(widths_um.sum()) / len(widths_um)
    arc = even_steps(start, stop, _STEP_UM / um_per_px)
    points = line.at(arc)
    turn_arc, turns, step_px = _turns(flagellum, um_per_px, settings)
    curvature = turns / (step_px * um_per_px)
    # Smoothing spreads the border's false corner over about three times its scale.
    spread = np.array([[-3], [0], [3]]) * settings.curvature_smoothing_um / um_per_px
    turn_in_view = flagellum.is_in_view(turn_arc + spread).all(axis=0)
    has_end_piece = flagellum.is_in_view(stop) and (stop - start) * um_per_px > _WHOLE_UM
    end_piece_px = _END_PIECE_UM / um_per_px if has_end_piece else 0
    columns = {
        "tail_visible_length_um": (stop - start - gaps_px(flagellum)[1]) * um_per_px,
        "tail_branch_length_um": flagellum.side_branches_px * um_per_px,
        "tail_width_um": width_um,
        "tail_width_variation": _spread_about_taper(section_arc, widths_um - width_um) / width_um,
        "tail_max_angle_deg": flagellum.max_angle_deg(
            start, stop - end_piece_px, settings.bend_chord_um / um_per_px
        ),
        "centreline_x_px": tuple(points.real.tolist()),
        "centreline_y_px": tuple(points.imag.tolist()),
        "centreline_width_um": tuple(np.interp(arc, section_arc, widths_um).tolist()),
        "centreline_curvature_per_um": tuple(np.interp(arc, turn_arc, curvature).tolist()),
    }
    if len(seen := turns[turn_in_view]):
        heading, seen_um = seen.cumsum(), len(seen) * step_px * um_per_px
        columns["tail_mean_curvature_per_um"] = float(abs(seen).sum()) / seen_um
        columns["tail_winding_deg"] = math.degrees(heading.max(initial=0) - heading.min(initial=0))
    return columns


def _turns(
    flagellum: Flagellum, um_per_px: float, settings: MeasureSettings
) -> tuple[np.ndarray, np.ndarray, float]:
    """Evenly spaced places on the tail, the turn in radians at each, and their spacing.

    Rebuilt ends are left out: they say where a line stops, but not how it bends.
    """
    first, stop = flagellum.line.core_px
    start = max(first, flagellum.junction_px)
    arc = even_steps(start, stop, min(_STEP_UM / 2 / um_per_px, (stop - start) / 2))
    step_px = arc.item(1) - arc.item(0)
    scale_steps = settings.curvature_smoothing_um / um_per_px / step_px
    points = smooth(flagellum.line.at(arc), scale_steps)
    chords = points[1:] - points[:-1]
    return arc[1:-1], np.angle(chords[1:] * np.conj(chords[:-1])), step_px


def gaps_px(flagellum: Flagellum) -> tuple[float, float]:
    """Measure the tail's gaps inside the field, and those where it leaves and comes back."""
    in_gap = ((flagellum.parts == 0) & (flagellum.arc_px > flagellum.junction_px))[:-1]
    outside_px = flagellum.length_where(
        flagellum.border_distance_px[:-1][in_gap] <= flagellum.width_px
    )
    return flagellum.length_where(in_gap) - outside_px, outside_px


def hides_clump(flagellum: Flagellum, area_px: int, width_um: float, um_per_px: float) -> bool:
    """Tell whether there is much more tail than a line of this width accounts for."""
    traced_px = flagellum.length_where(flagellum.parts == int(Part.TAIL))
    line_area_px = (traced_px + flagellum.untraced_px[Part.TAIL]) * width_um / um_per_px
    return area_px - line_area_px > max(_MIN_CLUMP_UM2 / um_per_px**2, _MIN_CLUMP_SHARE * area_px)


def _spread_about_taper(arc: np.ndarray, excess: np.ndarray) -> float:
    """Measure unevenness apart from the taper, since every tail narrows towards its tip."""
    along = arc - arc.sum() / len(arc)
    residuals = excess - along * (along.dot(excess) / along.dot(along))
    return math.sqrt(residuals.dot(residuals) / len(arc))
