"""Curves as arrays of complex numbers, x + iy."""

import cv2
import numpy as np
from scipy.linalg import solveh_banded

_THIRD_DIFFERENCE = (-1.0, 3.0, -3.0, 1.0)
_MAX_SCALE_STEPS = 40


def even_steps(start: float, stop: float, step: float) -> np.ndarray:
    """Go from `start` to `stop` inclusive, about `step` apart."""
    return np.linspace(start, stop, max(1, round((stop - start) / step)) + 1)


def sample(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample a float32 image at a 2-D array of points: bilinear, and 0 outside it."""
    x, y = points.real.astype(np.float32), points.imag.astype(np.float32)
    return cv2.remap(image, x, y, cv2.INTER_LINEAR)


def smooth(points: np.ndarray, weights: np.ndarray, scale_steps: float) -> np.ndarray:
    """Whittaker's smoother, for evenly spaced points with positive weights.

    It penalises third differences, that is changes of curvature, so arcs keep their radius and
    ends their bend, which a moving average would both flatten.
    """
    count = len(points)
    if count < len(_THIRD_DIFFERENCE):
        return points
    # Any stiffer, and the equations lose their precision.
    stiffness = min(scale_steps, _MAX_SCALE_STEPS) ** 6
    bands = np.zeros((4, count))
    for i, first in enumerate(_THIRD_DIFFERENCE):
        for band, second in enumerate(_THIRD_DIFFERENCE[i:]):
            bands[band, i : count - 3 + i] += first * second * stiffness
    bands[0] += weights
    centred = (points - points[0]) * weights
    xy = solveh_banded(bands, centred.view(float).reshape(-1, 2), lower=True, check_finite=False)
    return points[0] + xy[:, 0] + 1j * xy[:, 1]
