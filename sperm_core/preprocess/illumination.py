"""Flat-fielding: from camera values to the optical density of the stain."""

from typing import Any

import cv2
import numpy as np

from sperm_core.geometry.resample import resize, scaled_shape

GLASS_UM_PER_PX = 0.85
GLASS_WINDOW_UM = 20.0
_DARK_OFFSET = 4
"""In grey levels. It keeps the noise of a nearly black nucleus from exploding."""


def estimate_glass(
    image: np.ndarray, um_per_px: float, window_um: float = GLASS_WINDOW_UM
) -> np.ndarray:
    """The colour of bare glass across the field, as a coarse float32 RGB image.

    A median over a window several heads wide ignores sperm, and follows vignetting and haze.
    """
    coarse = resize(image, scaled_shape(image.shape[:2], um_per_px, GLASS_UM_PER_PX))
    reach = round(window_um / GLASS_UM_PER_PX / 2)
    # Mirrored, since repeating the edge would let a head on the border pass for glass.
    padded = np.pad(coarse, ((reach, reach), (reach, reach), (0, 0)), mode="symmetric")
    median = cv2.medianBlur(padded, 2 * reach + 1)[reach:-reach, reach:-reach]
    return cv2.GaussianBlur(median.astype(np.float32), (0, 0), reach / 4)


def optical_density(image: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """ln(glass / image) per channel: 0 on bare glass, and additive where stained things overlap."""
    return np.log(attenuation(image.astype(np.float32), resize(glass, image.shape[:2])))


def attenuation(image: Any, lamp: Any) -> Any:
    """Tell how many times darker than the lamp each pixel is. Takes float arrays or tensors."""
    return (lamp + _DARK_OFFSET) / (image + _DARK_OFFSET)
