"""From a mask for each box to one for each sperm. The network has told the tails apart already."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from sperm_core.layers import from_layers
from sperm_core.segmentation import Segmentation
from sperm_core.sperm import FLAGELLUM, HEAD, Sperm
from sperm_core.untangle.settings import UntangleSettings

_SAME_HEAD_SHARE = 0.5
_MIN_PIECE_UM2 = 0.3


def find_sperm(segmentation: Segmentation, settings: UntangleSettings) -> list[Sperm]:
    px_um2 = segmentation.field_um_per_px**2
    scored = []
    masks = from_layers(segmentation.channels)
    for mask, scores in zip(masks, segmentation.details["scores"], strict=True):
        doubts = ("uncertain_tail",) if scores["tail"] < settings.min_tail_certainty else ()
        confidence = scores["box"] * scores["head"] * scores["tail"]
        scored.append(replace(_tidied(mask, px_um2), confidence=confidence, flags=doubts))

    taken, kept = np.zeros(segmentation.field_shape, bool), {}
    for one in sorted(scored, key=lambda one: -one.confidence):
        head = one.mask(*HEAD)
        if (
            one.confidence >= settings.min_confidence
            and head.sum() * px_um2 >= settings.min_head_area_um2
            and taken[one.box][head].mean() < _SAME_HEAD_SHARE
        ):
            taken[one.box] |= head
            y, x = np.argwhere(head).mean(axis=0)
            kept[one] = (one.top + y, one.left + x)
    return sorted(kept, key=kept.__getitem__)


def _tidied(mask: Sperm, px_um2: float) -> Sperm:
    """A box often holds bits of other sperm. Keep one head, and no specks of tail."""
    heads, pieces = (ndimage.label(mask.mask(*parts))[0] for parts in (HEAD, FLAGELLUM))
    head = heads == np.bincount(heads[heads > 0]).argmax()
    flagellum = (pieces > 0) & (np.bincount(pieces.ravel()) * px_um2 >= _MIN_PIECE_UM2)[pieces]
    return Sperm.cropped(mask.parts * (head | flagellum), mask.top, mask.left)
