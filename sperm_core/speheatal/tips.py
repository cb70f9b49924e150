"""How a spliced tail ends: at the border, at its tip, or where it is lost from sight."""

import numpy as np

from sperm_core.curves import arc_lengths, unit
from sperm_core.segmentation import Segmentation
from sperm_core.speheatal.layers import DYE, HEADS, TAILS
from sperm_core.untangle.sampling import border_distance_um

_HEADING_UM = 1.5
_REACH_UM = 1.5
"""A skeleton stops about this short of the border, or of whatever hides the tail."""
_CLEAR_OF_ITSELF_UM = 0.7
_FAN = np.exp(1j * np.radians(np.arange(-60, 61, 10)))


def finished(field: Segmentation, line: np.ndarray) -> tuple[np.ndarray, bool]:
    """The line, drawn on to the border if it leaves there. False if it may go on unseen."""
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
