"""Finding the same sperm in two analyses of one image."""

import numpy as np

SAME_HEAD_UM = 1.5
"""Half a head's width, so that a head that is lost is never taken for its neighbour."""


def pair_heads(first: np.ndarray, second: np.ndarray, um_per_px: float) -> list[tuple[int, int]]:
    """Pair the centres (n × 2, in pixels) that are near, and each the other's nearest."""
    if not (len(first) and len(second)):
        return []
    distances = np.linalg.norm(first[:, None] - second[None], axis=2) * um_per_px
    back = distances.argmin(axis=0)
    return [
        (own, other)
        for own, other in enumerate(distances.argmin(axis=1).tolist())
        if back[other] == own and distances[own, other] <= SAME_HEAD_UM
    ]
