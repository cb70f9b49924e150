"""The midpiece: its rectangle, and how it joins the head."""

from typing import Any

import numpy as np

from sperm_core.base.sperm import Part
from sperm_core.measure.flagellum.trace import Flagellum
from sperm_core.measure.head.head import Head
from sperm_core.measure.settings import MeasureSettings

_MIN_LENGTH_PX = 3
_MAX_UNTRACED_SHARE = 0.15
_MIN_AXIS_ELLIPTICITY = 1.25


def midpiece_columns(
    flagellum: Flagellum,
    area_px: int,
    head: Head | None,
    um_per_px: float,
    settings: MeasureSettings,
) -> dict[str, Any]:
    """Chen et al. (2024), Table II. Empty if the line does not run the length of the midpiece.

    The rectangle is fitted along the centreline. One laid over a bent midpiece would be both too
    short and too wide, and so call it thick.
    """
    length_px = flagellum.junction_px
    seen_px = flagellum.length_where(flagellum.parts == Part.MIDPIECE)
    untraced_px = flagellum.untraced_px[Part.MIDPIECE]
    if min(length_px, seen_px) < _MIN_LENGTH_PX or untraced_px > _MAX_UNTRACED_SHARE * seen_px:
        return {}
    width_px = area_px / seen_px
    if width_px > length_px:
        return {}
    columns = {
        "midpiece_length_um": length_px * um_per_px,
        "midpiece_width_um": width_px * um_per_px,
        "midpiece_max_angle_deg": flagellum.max_angle_deg(
            0, length_px, settings.bend_chord_um / um_per_px
        ),
    }
    if head and head.length_px >= _MIN_AXIS_ELLIPTICITY * head.width_px:
        neck, end = flagellum.line.at(np.array([0, length_px]))
        from_centre = (neck - head.centre) / head.axis
        backwards = head.axis if from_centre.real >= 0 else -head.axis
        angle = abs(np.angle((end - neck) / backwards))
        columns["head_midpiece_angle_deg"] = float(np.degrees(angle))
        columns["midpiece_offset_um"] = float(abs(from_centre.imag)) * um_per_px
    return columns
