"""Flat-fielding: from camera values to the optical density of the stain."""

import cv2
import numpy as np
from numpy.polynomial import polynomial

from sperm_core.base.lit_area import LitOutline
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.quantile import quantile
from sperm_core.preprocess.unlit import unlit_pixels

GLASS_UM_PER_PX = 0.85
GLASS_WINDOW_UM = 20.0
DARK_OFFSET = 4
"""In grey levels. It keeps the noise of a nearly black nucleus from exploding."""
_CLEAR = 220
"""The level of glass that is just as bright as the lamp's surface says."""
_DEGREE, _MOST_SAMPLES = 4, 1500
_STRIP_PX = 64


def estimate_glass(
    image: np.ndarray,
    um_per_px: float,
    window_um: float = GLASS_WINDOW_UM,
    unlit: np.ndarray | None = None,
) -> np.ndarray:
    """Estimate the colour of bare glass across the field, as a coarse float32 RGB image.

    A smooth surface follows the lamp's fall-off right up to the edge. A median of what is left,
    over a window several heads wide, ignores sperm and follows haze. `unlit` marks the pixels
    of the coarse image that show no slide.
    """
    coarse = resize(image, scaled_shape(image.shape[:2], um_per_px, GLASS_UM_PER_PX))
    outside = np.zeros(coarse.shape[:2], bool) if unlit is None else unlit
    unlit = cv2.dilate(outside.view(np.uint8), None) > 0
    lamp = _lamp(coarse.astype(np.float32), ~unlit, window_um / GLASS_UM_PER_PX)
    haze = np.rint(coarse / lamp * _CLEAR).clip(0, 255).astype(np.uint8)
    haze[unlit] = _CLEAR
    reach = round(window_um / GLASS_UM_PER_PX / 2)
    # Mirrored, since repeating the edge would let a head on the border pass for glass.
    padded = np.pad(haze, ((reach, reach), (reach, reach), (0, 0)), mode="symmetric")
    median = cv2.medianBlur(padded, 2 * reach + 1)[reach:-reach, reach:-reach]
    glass = lamp * cv2.GaussianBlur(median.astype(np.float32), (0, 0), reach / 4) / _CLEAR
    return np.minimum(glass, 255)


def _lamp(coarse: np.ndarray, lit: np.ndarray, window_px: float) -> np.ndarray:
    """Fit a polynomial to the lit glass. In a small picture sperm would bend it, so it is flat."""
    # Counted from both edges, so that a turned or mirrored field gives the same samples.
    step = 1 + int((lit.sum() / _MOST_SAMPLES) ** 0.5)
    from_edge = (np.minimum(np.arange(side), np.arange(side)[::-1]) for side in lit.shape)
    sampled = lit & np.logical_and.outer(*(distance % step == 0 for distance in from_edge))
    rows, columns = np.nonzero(sampled if sampled.any() else ~sampled)
    colours = coarse[rows, columns]
    if min(np.ptp(rows), np.ptp(columns)) < 1.5 * window_px:
        return np.broadcast_to(np.maximum(np.median(colours, axis=0), 1), coarse.shape)
    y, x = (np.linspace(-1, 1, side) for side in lit.shape)
    powers = np.add.outer(*[np.arange(_DEGREE + 1)] * 2) <= _DEGREE
    terms = polynomial.polyvander2d(y[rows], x[columns], [_DEGREE] * 2)[:, powers.ravel()]
    bare = np.ones(len(rows), bool)
    # It gives an answer where the samples leave some term open.
    ridge = 1e-9 * np.eye(terms.shape[1])
    for _ in range(4):
        chosen = terms.T * bare
        weights = np.linalg.solve(chosen @ terms + ridge, chosen @ colours)
        misfit = (colours - terms @ weights) @ np.full(3, 1 / 3)
        misfit = abs(misfit - quantile(misfit))
        bare = misfit <= 3 * quantile(misfit) + 0.5
    table = np.zeros((*powers.shape, 3))
    table[powers] = weights
    lamp = np.moveaxis(polynomial.polygrid2d(y, x, table), 0, 2)
    dimmest = np.maximum(0.9 * colours[bare].min(axis=0), 1)
    return lamp.clip(dimmest, np.maximum(colours.max(axis=0), 1)).astype(np.float32)


def with_glass_outside(image: np.ndarray, glass: np.ndarray, lit: LitOutline) -> np.ndarray:
    """Paint bare glass over what is not lit, so that nothing is found there."""
    if lit is None:
        return image
    shape, painted = image.shape[:2], image.copy()
    unlit = unlit_pixels(lit, shape, shape)
    # One channel at a time, since a scan's tile as floats would take 0.4 GB.
    for channel in range(3):
        bare = resize(np.ascontiguousarray(glass[..., channel]), shape)
        np.copyto(painted[..., channel], np.rint(bare, out=bare), "unsafe", unlit)
    return painted


def optical_density(image: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """ln(glass / image) per channel: 0 on bare glass, and additive where stained things overlap."""
    density = resize(glass + np.float32(DARK_OFFSET), image.shape[:2])
    # In strips, which stay in the cache, and spare a large field a second copy in floats.
    for top in range(0, len(image), _STRIP_PX):
        strip = density[top : top + _STRIP_PX]
        np.log(strip / (image[top : top + _STRIP_PX] + np.float32(DARK_OFFSET)), out=strip)
    return density
