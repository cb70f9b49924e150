"""How sharp a field is, from the edges of its heads."""

import cv2
import numpy as np

from sperm_core.geometry.resample import resize, scaled_shape

_UM_PER_PX = 0.106
_FINE_PX, _COARSE_PX = 1.0, 4.0
_STROKE = np.ones((15, 15), np.uint8)
_LEAST_SLOPE = 0.01
"""Of the glass's brightness, per pixel: about a sixth of that at a faint head's edge."""


def edge_blur_um(image: np.ndarray, um_per_px: float) -> float | None:
    """The σ of the blur on the edges of the darkest blobs, or None if there are none.

    An edge blurred by σ and smoothed by s has a slope proportional to 1 / √(σ² + s²). The ratio
    of its slopes at two values of s gives σ, whatever its contrast.
    """
    shape = scaled_shape(image.shape[:2], um_per_px, _UM_PER_PX)
    grey = resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), shape).astype(np.float32)
    fine, coarse = (_slope(grey, smoothing) for smoothing in (_FINE_PX, _COARSE_PX))
    # Burnt-in text and scale bars are sharp whatever the focus, but thinner than any head.
    blobs = cv2.morphologyEx(
        cv2.morphologyEx(grey, cv2.MORPH_CLOSE, _STROKE), cv2.MORPH_OPEN, _STROKE
    )
    is_dark = blobs < (blobs.min() + np.median(blobs[::4, ::4])) / 2
    coarse *= cv2.dilate(is_dark.view(np.uint8), _STROKE)
    if coarse.max() <= _LEAST_SLOPE * max(float(grey.mean()), 1):
        return None
    edges = coarse > 0.7 * coarse.max()
    squared = float(np.percentile(fine[edges], 95) / np.percentile(coarse[edges], 95)) ** 2
    variance = max(_COARSE_PX**2 - squared * _FINE_PX**2, 0) / max(squared - 1, 1e-3)
    return _UM_PER_PX * variance**0.5


def _slope(grey: np.ndarray, smoothing_px: float) -> np.ndarray:
    smooth = cv2.GaussianBlur(grey, (0, 0), smoothing_px)
    return cv2.magnitude(cv2.Sobel(smooth, -1, 1, 0), cv2.Sobel(smooth, -1, 0, 1)) / 8
