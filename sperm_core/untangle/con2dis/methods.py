"""CON2DIS, and the four clusterings that Shi et al. (2025) set against it in their Table 2.

Each takes the points of a skeleton, and gives the indices of each cluster's points. The paper does
not say how any of them chooses k. The spectral ones share one rule, and the others take the k of
CON2DIS, so that the five differ only in what they count as similar.
"""

from collections.abc import Callable

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans

from sperm_core.geometry.curves import xy
from sperm_core.untangle.con2dis.affinity import affinity_matrix, conformity, near_pairs, symmetric
from sperm_core.untangle.con2dis.spectral import groups, spectral_clusters
from sperm_core.untangle.con2dis.tangents import fit_tangents, local_tangents


def con2dis(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Distance, conformity and connectivity."""
    return spectral_clusters(affinity_matrix(points, fit_tangents(points), um_per_px), points)


def kmeans(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Distance alone."""
    k = len(con2dis(points, um_per_px))
    return groups(KMeans(k, n_init=2, random_state=0).fit_predict(xy(points)))


def agglomerative(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Distance and connectivity: the two closest clusters are merged until k are left."""
    k = len(con2dis(points, um_per_px))
    return groups(AgglomerativeClustering(k, linkage="single").fit_predict(xy(points)))


def lsa(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Distance, and the local subspace affinity of Yan and Pollefeys (2006): exp(-sin² θ)."""
    first, second = near_pairs(points, um_per_px)
    tangents = local_tangents(points)
    affinity = np.exp(-((tangents[first] / tangents[second]).imag ** 2))
    return spectral_clusters(symmetric(affinity, first, second), points)


def spectral(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Normalised cuts (Shi and Malik 2000) of distance times the conformity of local tangents."""
    first, second = near_pairs(points, um_per_px)
    tangents = local_tangents(points)
    affinity = conformity(tangents[first], tangents[second])
    return spectral_clusters(symmetric(affinity, first, second), points)


CLUSTERINGS: dict[str, Callable[[np.ndarray, float], list[np.ndarray]]] = {
    method.__name__: method for method in (kmeans, agglomerative, lsa, spectral, con2dis)
}
