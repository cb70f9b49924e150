"""Steger's sub-pixel centre points, and the edges beside them.

Steger (1998), as Chen et al. (2024), section III-B, use it. Derivatives are taken only at the
points asked for, never over the whole image. Images are float32, 1 on the line and 0 off it, with
an empty margin of `margin_px`.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sperm_core.measure.curves import sample

_EDGE_REACH_WIDTHS = 1.5


@dataclass(frozen=True, eq=False)
class CentrePoints:
    points: np.ndarray
    normals: np.ndarray
    shifts_px: np.ndarray
    """How far each point lies from the pixel that found it. Infinite where there is no ridge."""


def line_sigma_px(width_px: float) -> float:
    """Choose σ. A bar has a single ridge from width / 2√3 on; more evens out its staircase."""
    return max(1.0, round(4 * 0.4 * width_px) / 4)


def margin_px(width_px: float) -> int:
    return int(3.5 * line_sigma_px(width_px) + width_px) + 4


@lru_cache(maxsize=64)
def _kernels(sigma_px: float) -> np.ndarray:
    """Give the weights of a square patch for rx, ry, rxx, rxy and ryy, along the last axis."""
    reach = int(3.5 * sigma_px)
    x = np.arange(-reach, reach + 1)
    bell = np.exp(-(x**2) / (2 * sigma_px**2))
    bell /= bell.sum()
    slope = x / sigma_px**2 * bell
    bend = (x**2 - x**2 @ bell) / sigma_px**4 * bell
    pairs = [(bell, slope), (slope, bell), (bell, bend), (slope, slope), (bend, bell)]
    return np.stack([np.outer(*pair) for pair in pairs], axis=-1).astype(np.float32)


def derivatives(image: np.ndarray, points: np.ndarray, sigma_px: float) -> np.ndarray:
    """Give rx, ry, rxx, rxy and ryy of the smoothed image, at the pixel nearest each point."""
    kernels = _kernels(sigma_px)
    side = len(kernels)
    # A sliding window view whose items are whole rows of a patch, which NumPy copies at one go.
    last_row, last_column = (length - side for length in image.shape)
    shape, strides = (last_row + 1, last_column + 1, side), (*image.strides, image.strides[0])
    patches = np.ndarray(shape, f"V{side * image.itemsize}", image, strides=strides)
    corners = np.rint(points) - side // 2 * (1 + 1j)
    rows = np.minimum(np.maximum(corners.imag, 0), last_row).astype(int)
    columns = np.minimum(np.maximum(corners.real, 0), last_column).astype(int)
    return (patches[rows, columns].view(image.dtype) @ kernels.reshape(-1, 5)).T.astype(float)


def centre_points(image: np.ndarray, near: np.ndarray, sigma_px: float) -> CentrePoints:
    """Find where the first derivative along the normal vanishes, seen from the nearest pixels.

    The normal is the Hessian's eigenvector with the most negative eigenvalue.
    """
    rx, ry, rxx, rxy, ryy = derivatives(image, near, sigma_px)
    anisotropy = (rxx - ryy) / 2 + 1j * rxy
    normals = 1j * np.exp(0.5j * np.angle(anisotropy))
    second = (rxx + ryy) / 2 - abs(anisotropy)
    is_ridge = second * sigma_px**2 < -0.02
    shifts = -(rx * normals.real + ry * normals.imag) / np.where(is_ridge, second, -np.inf)
    points = np.rint(near) + np.clip(shifts, -sigma_px, sigma_px) * normals
    return CentrePoints(points, normals, np.where(is_ridge, abs(shifts), np.inf))


def cross_sections(
    image: np.ndarray, centres: CentrePoints, width_px: float
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the width along each normal, and |cos α| between its edges' gradients (Eq. 5).

    Both are 0 where a point is off the line or an edge is out of reach.
    """
    step = 0.5
    reach = np.arange(0, _EDGE_REACH_WIDTHS * width_px + 2, step)
    origins = np.tile(centres.points, 2)
    directions = np.concatenate([centres.normals, -centres.normals])
    profiles = sample(image, origins[:, None] + directions[:, None] * reach)
    first_out = (profiles < 0.5).argmax(axis=1)
    rays = np.arange(len(origins))
    inner, outer = profiles[rays, first_out - 1], profiles[rays, first_out]
    has_edge = first_out > 0
    overshoot = (0.5 - outer) / np.where(has_edge, inner - outer, np.inf)
    distances = (first_out - overshoot) * step

    rx, ry = derivatives(image, origins + directions * distances, line_sigma_px(width_px / 2))[:2]
    one_side, other_side = np.arctan2(ry, rx).reshape(2, -1)
    has_edges = has_edge.reshape(2, -1).all(axis=0)
    widths = distances.reshape(2, -1).sum(axis=0)
    return widths * has_edges, abs(np.cos(one_side - other_side)) * has_edges
