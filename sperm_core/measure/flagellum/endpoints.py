"""Rebuilding the end of a line, where Steger's points stray into its corners."""

import cmath
import math

import numpy as np

from sperm_core.geometry.curves import unit
from sperm_core.measure.curves import sample
from sperm_core.measure.flagellum.steger import derivatives, line_sigma_px

_NEIGHBOURS = (1, 1 + 1j, 1j, -1 + 1j, -1, -1 - 1j, -1j, 1 - 1j)
# w1 and w2, per pixel and per radian. The paper gives no values.
_DISTANCE_WEIGHT = 1.0
_ANGLE_WEIGHT = 0.5
_MAX_REACH_WIDTHS = 3


def rebuild_end(
    image: np.ndarray, start: complex, direction: complex, width_px: float, momentum: float
) -> np.ndarray:
    """Find the points after `start`, up to where the line ends. Chen et al. (2024), Eq. 6.

    On the centreline the gradient lies along the line. Each step takes the better of the two
    neighbouring pixels that it points between, and blends that pixel's gradient into its own.
    The point itself stays on the gradient's ray, so that rounding errors do not add up.
    """
    sigma_px = line_sigma_px(width_px)
    # Gradients are in units of that at a straight edge, and point out of the line.
    scale = -sigma_px * math.sqrt(2 * math.pi)
    path = [start]
    for _ in range(int(_MAX_REACH_WIDTHS * width_px) + 2):
        here = path[-1]
        pixel = complex(round(here.real), round(here.imag))
        if not _is_on_line(image, pixel):
            break
        octant = math.floor(cmath.phase(direction) / (math.pi / 4))
        candidates = pixel + np.array([_NEIGHBOURS[octant % 8], _NEIGHBOURS[(octant + 1) % 8]])
        rx, ry = derivatives(image, candidates, sigma_px)[:2]
        gradients = scale * (rx + 1j * ry)
        steps = (candidates - here) / direction
        turns = abs(np.angle(gradients / direction))
        best = (_DISTANCE_WEIGHT * abs(steps.imag) + _ANGLE_WEIGHT * turns).argmin()
        path.append(here + direction * max(steps[best].real, 0.5))
        direction = complex(unit(momentum * direction + (1 - momentum) * gradients[best]))
    return _cut_at_edge(image, np.array([*path, path[-1] + direction]))[1:]


def _is_on_line(image: np.ndarray, pixel: complex) -> bool:
    row, column = int(pixel.imag), int(pixel.real)
    return 0 <= row < image.shape[0] and 0 <= column < image.shape[1] and image[row, column] > 0


def _cut_at_edge(image: np.ndarray, path: np.ndarray) -> np.ndarray:
    """Up to the place between two points at which the image falls to a half."""
    values = sample(image, path[None])[0]
    outside = np.flatnonzero(values < 0.5)
    if not len(outside):
        return path
    first = outside[0]
    if first == 0:
        return path[:1]
    share = (values[first - 1] - 0.5) / (values[first - 1] - values[first])
    return np.append(path[:first], path[first - 1] + share * (path[first] - path[first - 1]))
