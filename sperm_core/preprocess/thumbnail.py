"""A small picture of a field's stain, by which overlapping fields are recognised."""

import cv2
import numpy as np

from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.illumination import optical_density

THUMBNAIL_UM_PER_PX = 0.424
"""Four pixels of the image that it is made from: a whole number shrinks three times as fast."""
_FAINT_DENSITY = 0.02
_MEAN = np.full(3, 1 / 3, np.float32)


def thumbnail(image: np.ndarray, glass: np.ndarray, um_per_px: float) -> np.ndarray:
    """int8. Density is compressed, so that tails and specks count beside heads."""
    small = resize(image, scaled_shape(image.shape[:2], um_per_px, THUMBNAIL_UM_PER_PX))
    density = cv2.GaussianBlur(optical_density(small, glass) @ _MEAN, (0, 0), 0.7)
    return np.rint(12 * np.arcsinh(density / _FAINT_DENSITY)).astype(np.int8)
