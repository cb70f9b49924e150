"""Which tile a sperm belongs to, of those that show it."""

import numpy as np

from sperm_core.base.sperm import HEAD, Sperm
from sperm_core.scans.tiles import Tile


def belongs_to(sperm: Sperm, tile: Tile) -> bool:
    """Tell whether the head of a sperm that was found in a tile's image lies in its core."""
    head = sperm.mask(*HEAD)
    y, x = np.argwhere(head if head.any() else sperm.parts).mean(axis=0)
    x += sperm.left + tile.box.left - tile.core.left
    y += sperm.top + tile.box.top - tile.core.top
    return bool(0 <= x < tile.core.width and 0 <= y < tile.core.height)
