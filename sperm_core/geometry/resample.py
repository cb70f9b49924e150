"""Changing an image's pixel size."""

import cv2
import numpy as np

from sperm_core.base.sperm import Shape


def scaled_shape(shape: Shape, um_per_px: float, new_um_per_px: float) -> Shape:
    scale = um_per_px / new_um_per_px
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resize(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Average when shrinking, so that thin tails keep their stain; interpolate when growing."""
    shrinking = shape[0] < image.shape[0]
    method = cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
    return cv2.resize(image, shape[::-1], interpolation=method)
