"""A field taken apart into heads, dye and the tails that are left: Shi et al. (2025), Fig. 3."""

import cv2
import numpy as np

from sperm_core.engines.speheatal.enhance import darkness, disc
from sperm_core.engines.speheatal.layers import DYE, HEADS, N_LAYERS, STAIN, STAIN_STEP, TAILS
from sperm_core.engines.speheatal.sorting import Mask
from sperm_core.engines.speheatal.tail_pixels import tail_pixels, thin_stain

_AROUND_TAILS_UM = 1.5


def decompose(density: np.ndarray, heads: list[Mask], dye: list[Mask]) -> np.ndarray:
    """Fill the layers. A pixel of two heads goes to the earlier."""
    layers = np.zeros((N_LAYERS, *density.shape[:2]), np.int16)
    for number, head in reversed(list(enumerate(heads, 1))):
        layers[HEADS][head.box][head.inside] = number
    for block in dye:
        layers[DYE][block.box] |= block.inside
    grey, in_heads = darkness(density), layers[HEADS] > 0
    thin = thin_stain(grey, removed=in_heads | (layers[DYE] > 0))
    layers[TAILS] = tail_pixels(thin) & ~in_heads
    # Most of a field is glass, and zeros cost nothing to store.
    near_tails = cv2.dilate(layers[TAILS], disc(_AROUND_TAILS_UM))
    layers[STAIN] = np.rint(np.where(in_heads, grey, thin * near_tails).clip(0) / STAIN_STEP)
    return layers
