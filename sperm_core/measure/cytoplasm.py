"""The area of residual cytoplasm."""

import cv2
import numpy as np

from sperm_core.base.sperm import FLAGELLUM, Part, Sperm


def cytoplasm_area_um2(sperm: Sperm, um_per_px: float) -> float:
    """Measure the patch as a person sees it, with the stretch of midpiece that it wraps."""
    pixels = cv2.findNonZero((sperm.parts == int(Part.CYTOPLASM)).view(np.uint8))
    if pixels is None:
        return 0.0
    hull = cv2.fillConvexPoly(np.zeros(sperm.parts.shape, np.uint8), cv2.convexHull(pixels), 1)
    return (len(pixels) + int(np.count_nonzero(hull & sperm.mask(*FLAGELLUM)))) * um_per_px**2
