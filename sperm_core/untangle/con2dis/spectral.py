"""Spectral clustering of the affinity matrix: Shi et al. (2025), Eq. 7.

The paper leaves k open. Here it is the number of eigenvalues below that of the slowest mode of a
lone tail `_SHORTEST_CUT_UM` long. Tails that only cross are joined more weakly than that, and each
adds one such eigenvalue. A long tail adds some too and is cut, which splicing undoes; too small a
k would merge two tails, which nothing undoes.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from sklearn.cluster import KMeans

_SHORTEST_CUT_UM = 25.0
_MAX_CLUSTERS = 24
"""A tangle that needs more is split in stages, so that its cost stays nearly linear."""
_MIN_POINTS = 8


def spectral_clusters(affinity: sparse.csr_array, points: np.ndarray) -> list[np.ndarray]:
    """Give the indices of each cluster's points."""
    # W is block diagonal, so solving each block alone gives the same eigenvectors.
    labels = connected_components(affinity > 0, directed=False)[1]
    return [
        block[cluster]
        for block in groups(labels)
        for cluster in _split(affinity[block][:, block], points[block])
    ]


def _split(affinity: sparse.csr_array, points: np.ndarray) -> list[np.ndarray]:
    if len(points) < _MIN_POINTS:
        return [np.arange(len(points))]
    degree = sparse.diags_array(affinity.sum(axis=1), format="csc")
    # Inverting about a shift just below zero finds the smallest eigenvalues in a few steps.
    values, vectors = eigsh(
        (degree - affinity).tocsc(),
        k=min(_MAX_CLUSTERS, len(points) // 4),
        M=degree,
        sigma=-1e-3,
        v0=np.random.default_rng(0).random(len(points)),
        tol=1e-6,
    )
    slow = values < _slowest_mode(affinity, points)
    if slow.sum() < 2:
        return [np.arange(len(points))]
    clusters = groups(KMeans(slow.sum(), n_init=2, random_state=0).fit_predict(vectors[:, slow]))
    if slow.sum() < _MAX_CLUSTERS or len(clusters) == 1:
        return clusters
    return [
        cluster[part]
        for cluster in clusters
        for part in spectral_clusters(affinity[cluster][:, cluster], points[cluster])
    ]


def _slowest_mode(affinity: sparse.csr_array, points: np.ndarray) -> float:
    """Give (π s / L)² / 2, for a random walk with steps of variance s² on a line of length L."""
    pairs = affinity.tocoo()
    variance = np.average(abs(points[pairs.row] - points[pairs.col]) ** 2, weights=pairs.data)
    return float(variance * (np.pi / _SHORTEST_CUT_UM) ** 2 / 2)


def groups(labels: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(labels[order])))
