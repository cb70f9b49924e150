"""Curves as arrays of complex points, x + iy. The first pixel's centre is the origin."""

import numpy as np


def arc_lengths(points: np.ndarray) -> np.ndarray:
    """Measure the distance along the curve to each point."""
    arc = np.zeros(len(points) or 1)
    abs(points[1:] - points[:-1]).cumsum(out=arc[1:])
    return arc


def unit(vector: np.ndarray | complex) -> np.ndarray:
    """Give the direction of each vector; +x for a zero."""
    vector = vector + np.equal(vector, 0)
    return vector * (1 / abs(vector))


def xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)


def evenly_spaced(curve: np.ndarray, step: float) -> np.ndarray:
    """Resample a curve to at least two points, which include both ends."""
    arc = arc_lengths(curve)
    return np.interp(np.linspace(0, arc[-1], max(2, round(arc[-1] / step) + 1)), arc, curve)


def smoothed(curve: np.ndarray, sigma_points: float) -> np.ndarray:
    """Gaussian smoothing that leaves both ends in place."""
    reach = min(int(3 * sigma_points) + 1, len(curve) - 1)
    before, after = 2 * curve[0] - curve[reach:0:-1], 2 * curve[-1] - curve[-2 : -reach - 2 : -1]
    padded = np.concatenate([before, curve, after])
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma_points) ** 2)
    return np.convolve(padded, bell / bell.sum(), "valid")


def bridges(
    start: np.ndarray, leaving: np.ndarray, end: np.ndarray, arriving: np.ndarray, n_points: int
) -> np.ndarray:
    """Cubic Hermite curves between points with unit directions: `n_points` on each, ends aside."""
    t = (np.arange(n_points) + 0.5) / n_points
    start, leaving, end, arriving = (
        np.asarray(column)[..., None] for column in (start, leaving, end, arriving)
    )
    bulge = abs(end - start) * t * (1 - t) * ((1 - t) * leaving - t * arriving)
    return start + (end - start) * t**2 * (3 - 2 * t) + bulge
