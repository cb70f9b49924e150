"""The midpiece: its rectangle, how it joins the head, and whether its end can be seen."""

import cmath
import math
from typing import Any

import numpy as np

from sperm_core.base.sperm import Part
from sperm_core.geometry.curves import median, unit
from sperm_core.geometry.sampling import grey_at
from sperm_core.measure.flagellum.trace import Flagellum
from sperm_core.measure.head.head import Head
from sperm_core.measure.settings import MeasureSettings

_MIN_LENGTH_PX = 3
_MAX_UNTRACED_SHARE = 0.15
_MIN_AXIS_ELLIPTICITY = 1.25
_ACROSS_UM = np.linspace(-1.2, 1.2, 25)[:, None, None]
_FROM_END_UM = np.array([-1, 1])[:, None] * np.linspace(0.4, 2.0, 17)
_LEAST_STEP = 1.5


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
    seen_px = flagellum.length_where(flagellum.parts == int(Part.MIDPIECE))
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
        neck, end = flagellum.line.at(np.array([0, length_px])).tolist()
        from_centre = (neck - head.centre) / head.axis
        backwards = head.axis if from_centre.real >= 0 else -head.axis
        angle = abs(cmath.phase((end - neck) / backwards))
        columns["head_midpiece_angle_deg"] = math.degrees(angle)
        columns["midpiece_offset_um"] = float(abs(from_centre.imag)) * um_per_px
    return columns


def end_is_seen(image: np.ndarray, tail: np.ndarray, um_per_px: float) -> bool:
    """Tell whether the stain steps down where a tail's centreline, as x + iy, begins.

    In most sperm it does not. An engine then ends the midpiece where most labels do, which is a
    guess. The stain is summed across the line, so that a step in width counts too.
    """
    backwards = unit(tail[0] - tail[min(2, len(tail) - 1)])
    grid = tail[0] - backwards * (_FROM_END_UM + 1j * _ACROSS_UM) / um_per_px
    light = np.log1p(grey_at(image, grid.reshape(len(grid), -1))).reshape(grid.shape)
    beside = np.array([light[:3].sum(axis=0), light[-3:].sum(axis=0)]) / 3
    glass = median(beside.ravel())
    before, after = np.sort(glass - light[5:-5].sum(axis=0) / len(light[5:-5]))
    # A crossing tail or debris makes a step too, but also darkens the glass beside the line.
    is_clean = abs(glass - beside).max() < before[1] - after[-2]
    return bool(is_clean and after[0] > 0 and before[1] >= _LEAST_STEP * after[-2])
