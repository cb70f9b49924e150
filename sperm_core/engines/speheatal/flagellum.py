"""How a spliced tail ends, and its width and its midpiece's, from the stain across them."""

import numpy as np

from sperm_core.base.segmentation import Segmentation
from sperm_core.engines.speheatal.enhance import UM_PER_PX
from sperm_core.engines.speheatal.layers import DYE, HEADS, TAILS
from sperm_core.geometry.curves import arc_lengths, tangents, unit
from sperm_core.geometry.sampling import border_distance_um, interpolate
from sperm_core.geometry.tubes import (
    MIN_TAIL_UM,
    STEP_UM,
    Tube,
    axis_of,
    edge_um,
    running_mean,
    usual_of,
)
from sperm_core.untangle.con2dis.restore import GAMMA_UM

_HEADING_UM = 1.5
_REACH_UM = 1.5
"""A skeleton stops about this short of the border, or of whatever hides the tail."""
_CLEAR_OF_ITSELF_UM = 0.7
_FAN = np.exp(1j * np.radians(np.arange(-60, 61, 10)))

_ACROSS_UM = np.arange(0, 0.8, 0.04)
_MIN_RADIUS_UM = 0.12
_WIDTH_WINDOW_UM = 6.0
_MIDPIECE_WINDOW_UM = 1.5
_MIDPIECE_UM = 4.0
"""The WHO manual's median. Stain and width taper so evenly that no step in them marks the end."""


def restore_flagellum(stain: np.ndarray, line: np.ndarray) -> Tube | None:
    """Eq. 8 takes the foreground within γ of `line`. Its edge is where the stain falls to half.

    A running median keeps dirt and crossing tails from widening it. None if nothing is stained.
    """
    points = axis_of(line)
    normal = 1j * tangents(points)
    left, right = (
        interpolate(stain, points + side * normal * _ACROSS_UM[:, None], UM_PER_PX)
        for side in (1, -1)
    )
    seen = left[0] > 0
    if not seen.any():
        return None
    peak = np.maximum(left[:4], right[:4]).max(axis=0) + 1e-6
    radius = np.mean(
        [edge_um(side / peak, _ACROSS_UM[1], softness=0.2) for side in (left, right)], 0
    )
    has_tail = len(points) * STEP_UM > _MIDPIECE_UM + MIN_TAIL_UM
    n_midpiece = round(_MIDPIECE_UM / STEP_UM) if has_tail else len(points)
    in_tail = seen & (np.arange(len(seen)) >= min(n_midpiece, np.flatnonzero(seen)[-1]))
    steady = np.minimum(usual_of(radius, in_tail, _WIDTH_WINDOW_UM), GAMMA_UM)
    # γ would hide every thick midpiece.
    steady[:n_midpiece] = usual_of(radius, seen, _MIDPIECE_WINDOW_UM)[:n_midpiece]
    radius = np.maximum(running_mean(steady, 0.2), _MIN_RADIUS_UM)
    return Tube(points, radius, n_midpiece)


def finished(field: Segmentation, line: np.ndarray) -> tuple[np.ndarray, bool]:
    """Draw the line on to the border if it leaves there. Give False if it may go on unseen."""
    backwards = line[::-1]
    heading = unit(line[-1] - np.interp(_HEADING_UM, arc_lengths(backwards), backwards))
    steps = np.arange(0.1, _REACH_UM, 0.1)
    ahead = line[-1] + heading * steps
    inside = border_distance_um(field, ahead) > -field.um_per_px
    if not inside.all():
        return np.concatenate([line, ahead[inside]]), True
    around = (line[-1] + heading * _FAN[:, None] * steps[steps > _CLEAR_OF_ITSELF_UM]).ravel()
    pixels = np.rint(around[border_distance_um(field, around) >= 0] / field.um_per_px)
    layers = field.channels[:, pixels.imag.astype(int), pixels.real.astype(int)]
    return line, not layers[[HEADS, TAILS, DYE]].any()
