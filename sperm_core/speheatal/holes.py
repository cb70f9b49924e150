"""Small holes in a mask."""

import cv2
import numpy as np

from sperm_core.speheatal.enhance import UM_PER_PX


def without_holes(mask: np.ndarray, max_area_um2: float) -> np.ndarray:
    """Larger holes stay: they may be the inside of a coiled tail."""
    outside = np.pad(~mask, 1, constant_values=True).view(np.uint8)
    _, holes, stats, _ = cv2.connectedComponentsWithStats(outside, connectivity=4)
    small = stats[:, cv2.CC_STAT_AREA] * UM_PER_PX**2 < max_area_um2
    small[holes[0, 0]] = False
    return mask | small[holes[1:-1, 1:-1]]
