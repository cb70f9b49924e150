"""Which way a sperm lies."""

import numpy as np

from sperm_core.base.sperm import Part, Sperm

_MIN_ELLIPTICITY = 1.15
"""A rounder head has no long axis to speak of."""


def pixels_of(sperm: Sperm, *parts: Part) -> np.ndarray:
    """List the x and y in the field of each pixel of these parts."""
    rows, columns = np.divmod(np.flatnonzero(sperm.mask(*parts)), sperm.parts.shape[1])
    return np.column_stack([columns + sperm.left, rows + sperm.top])


def towards_tail(head: np.ndarray, flagellum: np.ndarray, um_per_px: float) -> np.ndarray:
    """Find the unit vector along the head's long axis that points to its neck."""
    offsets = head - head.mean(axis=0)
    variances, axes = np.linalg.eigh(offsets.T @ offsets)
    if not len(flagellum):
        return axes[:, 1]
    around = flagellum - head.mean(axis=0)
    distances = np.hypot(*around.T)
    neck = around[distances <= distances.min() + 0.5 / um_per_px].mean(axis=0)
    if variances[1] < _MIN_ELLIPTICITY**2 * variances[0] and neck.any():
        return neck / np.hypot(*neck)
    return axes[:, 1] if axes[:, 1] @ neck >= 0 else -axes[:, 1]
