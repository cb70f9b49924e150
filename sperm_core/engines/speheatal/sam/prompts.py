"""Where SAM is asked what it sees. Points are x and y, as fractions of the tile."""

import cv2
import numpy as np
from scipy import ndimage
from segment_anything.utils.amg import build_point_grid

from sperm_core.engines.speheatal.enhance import UM_PER_PX, darkness, disc

_POINTS_PER_SIDE = 32
"""segment-anything's default, which the paper uses."""
_WIDER_THAN_TAILS_UM = 1.0
_STAINED_DENSITY = 0.15
"""In the enhanced image, where the palest acrosomes have about 0.3."""
_MIN_BLOB_UM2 = 1.5


def everywhere(tile: np.ndarray) -> np.ndarray:
    """SAM's everything mode."""
    return build_point_grid(_POINTS_PER_SIDE)


def at_blobs(tile: np.ndarray) -> np.ndarray:
    """Prompt at the middle of each stained blob, and at the grid points that fall on one."""
    stained = darkness(-np.log(np.maximum(tile, 1) / np.float32(255))) > _STAINED_DENSITY
    thick = cv2.morphologyEx(stained.view(np.uint8), cv2.MORPH_OPEN, disc(_WIDER_THAN_TAILS_UM))
    _, blobs, stats, _ = cv2.connectedComponentsWithStats(thick)
    large = 1 + np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] * UM_PER_PX**2 >= _MIN_BLOB_UM2)
    if not len(large):
        return np.empty((0, 2))
    size = np.array(tile.shape[1::-1])
    depth = cv2.distanceTransform(np.pad(thick, 1), cv2.DIST_L2, 5)[1:-1, 1:-1]
    middles = (np.array(ndimage.maximum_position(depth, blobs, large))[:, ::-1] + 0.5) / size
    grid = everywhere(tile)
    columns, rows = (grid * size).astype(int).T
    return np.concatenate([middles, grid[np.isin(blobs[rows, columns], large)]])


PROMPTS = {"everything": everywhere, "blobs": at_blobs}
