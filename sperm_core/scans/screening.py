"""Which tiles are worth analysing. The rules see how much is stained, and no sperm's form."""

from enum import StrEnum

import cv2
import numpy as np

from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.scans.scan import Scan
from sperm_core.scans.tiles import Tile

_UM_PER_PX = 1.0
_GLASS_WINDOW_PX = 31
_FAINTEST_HEAD = 0.06
"""How much darker than glass. That is about a tail's stain, and a small, pale head has more."""
_STAINED = 0.15
_MOST_STAINED_SHARE = 0.25
"""Heads cover 2% of a dense smear."""


class Skipped(StrEnum):
    BARE = "bare"
    THICK = "thick"
    OUT_OF_FOCUS = "out_of_focus"


def reason_to_skip(scan: Scan, tile: Tile, um_per_px: float) -> Skipped | None:
    """Judge a tile's core from a small copy. Its focus shows only at full size."""
    small = scan.read(tile.core, _UM_PER_PX / um_per_px)
    shape = scaled_shape((tile.core.height, tile.core.width), um_per_px, _UM_PER_PX)
    # Every usual stain absorbs green.
    green = resize(np.ascontiguousarray(small[..., 1]), shape)
    window = np.ones((_GLASS_WINDOW_PX,) * 2, np.uint8)
    glass = cv2.morphologyEx(green, cv2.MORPH_CLOSE, window)
    stain = (glass - green) / np.maximum(glass, 1)
    if stain.max() < _FAINTEST_HEAD:
        return Skipped.BARE
    return Skipped.THICK if np.mean(stain > _STAINED) > _MOST_STAINED_SHARE else None
