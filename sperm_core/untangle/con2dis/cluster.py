"""From a binary mask of tails to pieces of single tails: CON2DIS, Shi et al. (2025)."""

import numpy as np
from skimage.morphology import skeletonize

from sperm_core.untangle.con2dis.lines import lines_of
from sperm_core.untangle.con2dis.methods import CLUSTERINGS


def cluster_tails(mask: np.ndarray, um_per_px: float, method: str = "con2dis") -> list[np.ndarray]:
    """Find the centrelines of the clusters, as points x + iy in µm from one end to the other."""
    points = np.argwhere(skeletonize(mask)) @ [1j, 1] * um_per_px
    if len(points) < 3:
        return []
    clusters = CLUSTERINGS[method](points, um_per_px)
    return [line for cluster in clusters for line in lines_of(points[cluster], um_per_px)]
