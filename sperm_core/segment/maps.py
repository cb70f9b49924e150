"""What the network says about each pixel of a field."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sperm_core.segmentation import Segmentation
from sperm_core.sperm import Shape

N_ORIENTATIONS = 6

PARTS = slice(0, 6)
HEAD_CORE = 6
"""The probability of being well inside one head. Touching heads have separate cores."""
TIP = 7
CENTRELINE = slice(8, 8 + N_ORIENTATIONS)
FLOW = slice(CENTRELINE.stop, CENTRELINE.stop + 2)
N_CHANNELS = FLOW.stop

LEVELS = 100
"""Maps are kept in whole percent, which is finer than the network is sure of."""
LEAST_STAINED = 4
"""A pixel with a lower percentage of not being background is bare glass."""


@dataclass(frozen=True, eq=False)
class PartMaps(Segmentation):
    """`N_CHANNELS` of int8 percentages, at the network's pixel size. Bare glass is 0 in each."""

    @classmethod
    def quantised(cls, maps: np.ndarray, field_shape: Shape, field_um_per_px: float) -> PartMaps:
        """From float maps whose first channel is the probability of background."""
        channels = np.rint(maps * LEVELS).astype(np.int8)
        channels[0] = LEVELS - channels[0]
        # Most of a field is glass, and zeros cost nothing to store.
        channels *= channels[0] >= LEAST_STAINED
        return cls(channels, field_shape, field_um_per_px)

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
