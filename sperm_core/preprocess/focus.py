"""How sharp a field is, from the edges of its heads."""

from collections.abc import Iterator
from itertools import islice
from statistics import median_high

import cv2
import numpy as np

from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.quantile import quantile

_UM_PER_PX = 0.106
_FINE_PX, _COARSE_PX = 1.0, 4.0
_STROKE = np.ones((15, 15), np.uint8)
_MARGIN_PX = 25
"""Around a blob: half the stroke, and the reach of the coarse smoothing."""
_LEAST_SLOPE = 0.01
"""Of the glass's brightness, per pixel: about a sixth of that at a faint head's edge."""

_MARK_ONLY = 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
_MOST_BLOBS = 5
_LEAST_DEPTH = 0.25
"""A blob that takes less of the glass's light may be a smudge, and counts only as the first."""


def edge_blur_um(image: np.ndarray, um_per_px: float) -> float | None:
    """Measure the σ of the blur on the edges of the darkest blobs, or None if there are none.

    Each blob has a vote, so that a speck of dirt or a black label does not speak for the heads.
    """
    shape = scaled_shape(image.shape[:2], um_per_px, _UM_PER_PX)
    grey = resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), shape)
    least_slope = _LEAST_SLOPE * max(cv2.mean(grey)[0], 1)
    blurs = []
    for picture, blob in islice(_dark_blobs(grey), _MOST_BLOBS):
        fine, coarse = (_slope(picture, smoothing)[blob] for smoothing in (_FINE_PX, _COARSE_PX))
        if coarse.max() > least_slope:
            blurs.append(_blur_um(fine, coarse))
    return median_high(blurs) if blurs else None


def _dark_blobs(grey: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Give a picture of each blob, from the darkest on, and a mask of it with its edge."""
    # Burnt-in text and scale bars are sharp whatever the focus, but most are thinner than a head.
    blobs = cv2.morphologyEx(
        cv2.morphologyEx(grey, cv2.MORPH_CLOSE, _STROKE), cv2.MORPH_OPEN, _STROKE
    )
    glass = int(quantile(blobs[::4, ::4]))
    limit = float(glass)
    while (darkest := int(blobs.min())) < limit:
        row, column = divmod(int(blobs.argmin()), blobs.shape[1])
        filled = np.zeros(np.add(blobs.shape, 2), np.uint8)
        *_, (left, top, width, height) = cv2.floodFill(
            blobs, filled, (column, row), 0, 0, (glass - darkest) // 2, _MARK_ONLY
        )
        rows = slice(max(0, top - _MARGIN_PX), top + height + _MARGIN_PX)
        columns = slice(max(0, left - _MARGIN_PX), left + width + _MARGIN_PX)
        blob = cv2.dilate(filled[1:-1, 1:-1][rows, columns], _STROKE) > 0
        yield grey[rows, columns].astype(np.float32), blob
        blobs[rows, columns][blob] = glass
        limit = (1 - _LEAST_DEPTH) * glass


def _blur_um(fine: np.ndarray, coarse: np.ndarray) -> float:
    """Work out σ from the slopes around one blob.

    An edge blurred by σ and smoothed by s has a slope proportional to 1 / √(σ² + s²). The ratio
    of its slopes at two values of s gives σ, whatever its contrast.
    """
    edges = coarse > 0.7 * coarse.max()
    squared = (quantile(fine[edges], 0.95) / quantile(coarse[edges], 0.95)) ** 2
    variance = max(_COARSE_PX**2 - squared * _FINE_PX**2, 0) / max(squared - 1, 1e-3)
    return _UM_PER_PX * variance**0.5


def _slope(grey: np.ndarray, smoothing_px: float) -> np.ndarray:
    smooth = cv2.GaussianBlur(grey, (0, 0), smoothing_px)
    return cv2.magnitude(cv2.Sobel(smooth, -1, 1, 0), cv2.Sobel(smooth, -1, 0, 1)) / 8
