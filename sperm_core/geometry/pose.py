"""Which way a sperm lies."""

import cmath

import cv2
import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.geometry.curves import from_xy

_MIN_ELLIPTICITY = 1.15
"""A rounder head has no long axis to speak of."""


def pixels_of(sperm: Sperm, *parts: Part) -> np.ndarray:
    """List the x and y in the field of each pixel of these parts."""
    found = cv2.findNonZero(sperm.mask(*parts).view(np.uint8))
    pixels = np.zeros((0, 2), int) if found is None else found.reshape(-1, 2)
    return pixels + np.array([sperm.left, sperm.top])


def points_of(sperm: Sperm, *parts: Part) -> np.ndarray:
    """List the same as x + iy."""
    return from_xy(pixels_of(sperm, *parts))


def ellipse_of(mask: np.ndarray) -> tuple[complex, complex, float, float]:
    """Give a mask's centre, the direction of its long axis, and its variance along and across."""
    moments = cv2.moments(mask.astype(np.uint8, copy=False))
    x, y, xx, yy, xy = (
        moments[name] / moments["m00"] for name in ("m10", "m01", "mu20", "mu02", "mu11")
    )
    stretch = complex(xx - yy, 2 * xy)
    along, across = (xx + yy + abs(stretch)) / 2, max(xx + yy - abs(stretch), 0) / 2
    return complex(x, y), cmath.rect(1, cmath.phase(stretch) / 2), along, across


def towards_tail(head: np.ndarray, flagellum: np.ndarray, um_per_px: float) -> np.ndarray:
    """Find the unit vector along the head's long axis that points to its neck."""
    centre = from_xy(head).sum() / len(head)
    offsets, around = from_xy(head) - centre, from_xy(flagellum) - centre
    spread, stretch = np.vdot(offsets, offsets).real, complex(offsets.dot(offsets))
    axis = cmath.rect(1, cmath.phase(stretch) / 2)
    if len(around):
        distances = abs(around)
        neck = complex(around[distances <= distances.min() + 0.5 / um_per_px].sum())
        if spread + abs(stretch) < _MIN_ELLIPTICITY**2 * (spread - abs(stretch)) and neck:
            axis = neck / abs(neck)
        elif (neck / axis).real < 0:
            axis = -axis
    return np.array([axis.real, axis.imag])
