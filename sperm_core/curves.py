"""Curves as arrays of complex numbers, x + iy: what untangling and measuring both need."""

import numpy as np


def arc_lengths(points: np.ndarray) -> np.ndarray:
    """The distance along the curve to each point."""
    return np.concatenate([[0], np.cumsum(abs(np.diff(points)))])


def unit(vector: np.ndarray | complex) -> np.ndarray:
    """The direction of each vector; +x for a zero."""
    return np.exp(1j * np.angle(vector))
