"""Finding similar patches among very many, without comparing each with all."""

import cv2
import numpy as np

_COMPONENTS = 24
_MOST_FITTED = 2000
_FOREST = {"algorithm": 1, "trees": 4}
_CHECKS = 256


def most_similar(patches: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Give for each query the positions of `count` patches, which nearly always hold the best.

    Both are rows of unit length. The search is in randomised k-d trees (Muja and Lowe, 2009).
    """
    sample = patches[:: -(-len(patches) // _MOST_FITTED)]
    axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][:_COMPONENTS].T
    cv2.setRNGSeed(1)
    points = patches @ axes
    forest = cv2.flann_Index(points, _FOREST)
    return forest.knnSearch(queries @ axes, count, params={"checks": _CHECKS})[0]
