"""From a centreline back to a mask: Shi et al. (2025), Eq. 8."""

import cv2
import numpy as np

from sperm_core.geometry.curves import xy

GAMMA_UM = 0.42
"""The paper's 5 px, at about 0.083 µm each."""


def restore(line: np.ndarray, mask: np.ndarray, um_per_px: float) -> np.ndarray:
    """Take the pixels of `mask` within γ of `line`, and the line itself where it bridges a gap.

    Each tail is restored alone, so the pixels of a crossing belong to both.
    """
    off_line = np.ones(mask.shape, np.uint8)
    cv2.polylines(off_line, [np.rint(xy(line) / um_per_px).astype(np.int32)], False, 0)
    distance = cv2.distanceTransform(off_line, cv2.DIST_L2, cv2.DIST_MASK_5)
    return (mask & (distance * um_per_px < GAMMA_UM)) | (distance <= 1)
