"""What the network says about each pixel of a field."""

from dataclasses import dataclass

import numpy as np

from sperm_core.base.segmentation import Segmentation
from sperm_core.base.sperm import Part

N_ORIENTATIONS = 6

PARTS = slice(0, 6)
FLAGELLUM_PARTS = slice(Part.MIDPIECE, Part.TAIL + 1)
HEAD_CORE = 6
"""The probability of being well inside one head. Touching heads have separate cores."""
TIP = 7
CENTRELINE = slice(8, 8 + N_ORIENTATIONS)
FLOW = slice(CENTRELINE.stop, CENTRELINE.stop + 2)
N_CHANNELS = FLOW.stop

CELL_PX = 2
"""The field network works on square cells with this side."""
LEVELS = 100
"""Maps are kept in whole percent, which is finer than the network is sure of."""
LEAST_STAINED = 4
"""A pixel with a lower percentage of not being background is bare glass."""


@dataclass(frozen=True, eq=False)
class PartMaps(Segmentation):
    """`N_CHANNELS` of int8 percentages, at the network's pixel size. Bare glass is 0 in each."""

    def parts(self) -> np.ndarray:
        """The probability of background, then of each `Part`: 6 x height x width."""
        parts = self._fraction(PARTS)
        parts[0] = 1 - parts[0]
        return parts

    def tip(self) -> np.ndarray:
        """Peaks where a tail ends inside the field."""
        return self._fraction(TIP)

    def centreline(self) -> np.ndarray:
        """Ridges along midpieces and tails, one map per orientation, so that crossings show both.

        Map i is for the angle i * 180° / `N_ORIENTATIONS`, from the x axis towards the y axis.
        A line between two of these angles is shared linearly between their maps.
        """
        return self._fraction(CENTRELINE)

    def flow(self) -> np.ndarray:
        """x and y of the direction from head to tip. The vector is short where that is unclear."""
        return self._fraction(FLOW)

    def _fraction(self, which: int | slice) -> np.ndarray:
        return self.channels[which] / np.float32(LEVELS)


def flagellum_map(maps: PartMaps) -> np.ndarray:
    """The probability of midpiece or tail."""
    return maps.channels[FLAGELLUM_PARTS].sum(axis=0, dtype=np.int16) / np.float32(LEVELS)


def channels_at(maps: PartMaps, points: np.ndarray, which: slice = slice(None)) -> np.ndarray:
    """The channels at the nearest pixel, as a fraction: channels x the shape of `points`."""
    _, height, width = maps.channels.shape
    nearest = [np.rint(side / maps.um_per_px).astype(int) for side in (points.imag, points.real)]
    pixels = np.ravel_multi_index(nearest, (height, width), mode="clip")
    return maps.channels[which].reshape(-1, height * width).take(pixels, axis=1) / np.float32(
        LEVELS
    )
