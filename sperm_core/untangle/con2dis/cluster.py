"""From a binary mask of tails to pieces of single tails: CON2DIS, Shi et al. (2025)."""

import numpy as np
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree
from skimage.morphology import skeletonize

from sperm_core.curves import arc_lengths
from sperm_core.untangle.con2dis.affinity import affinity_matrix
from sperm_core.untangle.con2dis.spectral import spectral_clusters
from sperm_core.untangle.con2dis.tangents import fit_tangents
from sperm_core.untangle.curves import evenly_spaced, smoothed, xy

_CROSSING_UM = 1.5
"""The longest stretch that a cluster may have lost to a tail that crosses it."""
_MIN_PIECE_UM = 1.0


def cluster_tails(mask: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """The centreline of each cluster, as points x + iy in µm from one end to the other."""
    points = np.argwhere(skeletonize(mask)) @ [1j, 1] * um_per_px
    if len(points) < 2:
        return []
    affinity = affinity_matrix(points, fit_tangents(points), um_per_px)
    return [
        smoothed(evenly_spaced(line, um_per_px), sigma_points=2)
        for cluster in spectral_clusters(affinity, points)
        for line in _lines(points[cluster])
        if arc_lengths(line)[-1] >= _MIN_PIECE_UM
    ]


def _lines(points: np.ndarray) -> list[np.ndarray]:
    """The longest path through each connected part of a cluster. Spurs are left out."""
    tree = KDTree(xy(points))
    # Squared, so that a path takes many short steps and jumps only where it must.
    steps = tree.sparse_distance_matrix(tree, _CROSSING_UM, output_type="coo_matrix").power(2)
    steps = steps.tocsr()
    parts = connected_components(steps, directed=False)[1]
    lines = []
    for start in np.unique(parts, return_index=True)[1]:
        end = start
        for _ in range(2):
            distance, previous = dijkstra(steps, indices=end, return_predecessors=True)
            end = np.argmax(np.where(np.isfinite(distance), distance, -1))
        path = [end]
        while previous[path[-1]] >= 0:
            path.append(previous[path[-1]])
        lines.append(points[path])
    return lines
