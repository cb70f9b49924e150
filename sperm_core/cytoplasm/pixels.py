"""Comparing masks that lie in different boxes of one field."""

from dataclasses import replace

import cv2
import numpy as np

from sperm_core.base.sperm import Part, Sperm


def pixels_of(sperm: Sperm, *parts: Part) -> np.ndarray:
    """List where in the field these parts are, as x + iy. Their values must be consecutive."""
    points = cv2.findNonZero(cv2.inRange(sperm.parts, int(min(parts)), int(max(parts))))
    if points is None:
        return np.zeros(0, complex)
    return points.reshape(-1, 2).astype(float).view(complex)[:, 0] + complex(sperm.left, sperm.top)


def parts_under(box: Sperm, sperm: Sperm) -> Sperm:
    """Give what `sperm` has within the box of another mask."""
    shift = np.array([[1.0, 0, sperm.left - box.left], [0, 1, sperm.top - box.top]])
    parts = cv2.warpAffine(sperm.parts, shift, box.parts.shape[::-1], flags=cv2.INTER_NEAREST)
    return replace(box, parts=parts)
