"""How likely two skeleton points are to lie on one tail: Shi et al. (2025), Eq. 1 to 6."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.cluster import DBSCAN

from sperm_core.geometry.curves import xy

_NEIGHBOURHOOD_UM = 7.0
"""K is the number of points in this length of skeleton, so that it reaches across a crossing."""
_CONFORMITY_POWER = 32
"""The o of Eq. 3."""
_BREAK_UM = 0.8
"""DBSCAN's radius: a shorter break leaves a tail connected."""


def affinity_matrix(points: np.ndarray, tangents: np.ndarray, um_per_px: float) -> sparse.csr_array:
    """W of Eq. 6: symmetric, and with ones on its diagonal, as a point is its own neighbour."""
    first, second = near_pairs(points, um_per_px)
    # Connectivity, Eq. 2. Every point is a core point, or the tips of tails would be noise.
    component = DBSCAN(max(_BREAK_UM, 1.5 * um_per_px), min_samples=1).fit_predict(xy(points))
    connectivity = component[first] == component[second]
    return symmetric(conformity(tangents[first], tangents[second]) * connectivity, first, second)


def near_pairs(points: np.ndarray, um_per_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Distance, Eq. 1: each point with each of its K nearest. No other pair has an affinity."""
    n_near = min(len(points), max(3, round(_NEIGHBOURHOOD_UM / um_per_px)))
    nearest = KDTree(xy(points)).query(xy(points), k=n_near)[1]
    return np.repeat(np.arange(len(points)), n_near), nearest.ravel()


def conformity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Eq. 3, of unit tangents. Two lines have a single principal angle."""
    return abs((first / second).real) ** _CONFORMITY_POWER


def symmetric(affinity: np.ndarray, first: np.ndarray, second: np.ndarray) -> sparse.csr_array:
    one_way = sparse.csr_array((affinity, (first, second)), (first[-1] + 1,) * 2)
    return one_way.maximum(one_way.T)
