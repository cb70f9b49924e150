"""The eight ways to turn or mirror a field, and the one in which the field network sees it.

The network's answer changes a little with a field's orientation, which can tip a close verdict. So
it is shown each field in an orientation that the stain itself decides, however the file was saved.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.sperm import Shape
from sperm_core.engines.parts.maps import CENTRELINE, FLOW, N_CHANNELS, N_ORIENTATIONS

_DENSER_THAN_TAILS = 0.08


@dataclass(frozen=True)
class Turn:
    """Mirror x, then mirror y, then swap the two."""

    mirrors_x: bool = False
    mirrors_y: bool = False
    swaps: bool = False

    def of(self, picture: np.ndarray) -> np.ndarray:
        if self.mirrors_x or self.mirrors_y:
            # OpenCV's code is 1 for x, 0 for y and -1 for both.
            picture = cv2.flip(picture, -int(self.mirrors_x) if self.mirrors_y else 1)
        return cv2.transpose(picture) if self.swaps else picture

    def flat_indices_before(self, y: np.ndarray, x: np.ndarray, shape: Shape) -> np.ndarray:
        """Say where pixels of the turned picture lay in the picture of this shape."""
        height, width = shape
        if self.swaps:
            y, x = x, y
        y = height - 1 - y if self.mirrors_y else y
        return y * width + (width - 1 - x if self.mirrors_x else x)

    def channels(self) -> tuple[np.ndarray, np.ndarray]:
        """Give, for each channel of the turned maps, the channel that it was, and its sign."""
        order, signs = np.arange(N_CHANNELS), np.ones(N_CHANNELS, np.int8)
        angles = np.arange(N_ORIENTATIONS)
        signs[FLOW] = [-1 if self.mirrors_x else 1, -1 if self.mirrors_y else 1]
        if self.mirrors_x != self.mirrors_y:
            order[CENTRELINE] = order[CENTRELINE][-angles]
        if self.swaps:
            order[CENTRELINE] = order[CENTRELINE][N_ORIENTATIONS // 2 - angles]
            order[FLOW], signs[FLOW] = order[FLOW][::-1], signs[FLOW][::-1]
        return order, signs


def standard_turn(density: np.ndarray) -> Turn:
    """Lay the field's long side across, with most of its stain towards the lower right."""
    height, width, _ = density.shape
    grey = cv2.cvtColor(density, cv2.COLOR_RGB2GRAY)
    stain = cv2.threshold(grey, _DENSER_THAN_TAILS, 0, cv2.THRESH_TOZERO)[1]
    right = stain.sum(axis=0) @ (np.arange(width) - (width - 1) / 2)
    down = stain.sum(axis=1) @ (np.arange(height) - (height - 1) / 2)
    return Turn(right < 0, down < 0, (height, abs(down)) > (width, abs(right)))
