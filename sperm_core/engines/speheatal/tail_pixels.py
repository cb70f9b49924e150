"""The foreground that is left once heads and dye are removed: thin lines of stain.

Shi et al. (2025) get it by whitening the background. Tails that are 2% darker than a grainy
background pass no such threshold, so the stain is first averaged along lines.
"""

import cv2
import numpy as np

from sperm_core.engines.speheatal.enhance import UM_PER_PX, blurred, disc, noise_sd, without_holes

_WIDER_THAN_MIDPIECES_UM = 1.5
_ACROSS_UM = 0.17
_ALONG_UM = 0.7
_N_DIRECTIONS = 16
_SURE_SDS = 3.0
_MIN_NOISE = 1e-4
_FAINT, _CLEAR = 0.45, 0.75
_MIN_CLEAR_UM2 = 0.5
_HALO_UM = 0.25
_MAX_HOLE_UM2 = 0.15
_ROUNDNESS_PENALTY = 0.5
"""A speck curves along a line as much as across it, and a tail does not."""


def thin_stain(darkness: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Measure the density of what is no wider than a midpiece, over that of its surroundings."""
    smooth = blurred(darkness, UM_PER_PX)
    thin = cv2.morphologyEx(smooth, cv2.MORPH_TOPHAT, disc(_WIDER_THAN_MIDPIECES_UM))
    # Noise lifts a top-hat above zero.
    thin -= np.median(thin[::3, ::3])
    thin[cv2.dilate(removed.view(np.uint8), disc(2 * _HALO_UM)) > 0] = 0
    return thin


def tail_pixels(thin: np.ndarray) -> np.ndarray:
    """Find the tails' pixels. Faint lines count where they continue clear ones."""
    score = _line_score(thin)
    regions = cv2.connectedComponents((score > _FAINT).view(np.uint8))[1]
    clear_um2 = np.bincount(regions[score > _CLEAR], minlength=regions.max() + 1) * UM_PER_PX**2
    # Each pinhole would put a ring in the skeleton.
    return without_holes((clear_um2 >= _MIN_CLEAR_UM2)[regions], _MAX_HOLE_UM2)


def _line_score(thin: np.ndarray) -> np.ndarray:
    """Give the share of the best short line through each pixel that lies on a ridge.

    Each pixel's vote is bounded, so that a dark speck cannot make up for the rest of the line.
    """
    smooth = blurred(thin, _ACROSS_UM)
    xx, xy, yy = (cv2.Sobel(smooth, cv2.CV_32F, 2 - n, n) for n in range(3))
    sure = _SURE_SDS * noise_sd(xx, _MIN_NOISE)
    score = np.zeros_like(thin)
    for angle in np.arange(_N_DIRECTIONS) * np.pi / _N_DIRECTIONS:
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        across = xx * sin**2 - xy * (2 * sin * cos) + yy * cos**2
        along = xx + yy - across
        votes = np.tanh((-across - _ROUNDNESS_PENALTY * abs(along)) / sure)
        np.maximum(score, cv2.filter2D(votes, -1, _stroke(angle)), out=score)
    return score


def _stroke(angle: float) -> np.ndarray:
    reach = round(2 * _ALONG_UM / UM_PER_PX)
    steps = np.arange(-reach, reach + 1) * UM_PER_PX
    local = (steps + 1j * steps[:, None]) * np.exp(-1j * angle)
    weights = np.exp(-0.5 * ((local.real / _ALONG_UM) ** 2 + (2 * local.imag / UM_PER_PX) ** 2))
    return (weights / weights.sum()).astype(np.float32)
