"""Adding each sperm's cytoplasm to its mask."""

from dataclasses import replace

import cv2
import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import FLAGELLUM, HEAD, Part, Sperm
from sperm_core.cytoplasm.false_heads import is_false_head, joined, with_head_cut_back
from sperm_core.cytoplasm.outline import outline_cytoplasm
from sperm_core.cytoplasm.pixels import parts_under, pixels_of

_FILM_UM = 0.11
_LEAST_WRAPPED_UM2 = 0.5
"""Of the flagellum. A patch that covers less only touches it, and is debris."""


def with_cytoplasm(sperm: list[Sperm], field: StainedField) -> list[Sperm]:
    """Outline the cytoplasm at each neck, also where the engine took it for a head."""
    # A tight coil is as broad as a droplet, and hides any.
    in_view = {at: cell for at, cell in enumerate(sperm) if Flag.TAIL_CLUMPED not in cell.flags}
    patches = outline_cytoplasm(in_view, field)
    kept, um_per_px = dict(enumerate(sperm)), field.um_per_px
    # A head and its dark droplet may each claim the other. The head has more of an acrosome.
    for index in sorted(patches, key=lambda index: -len(pixels_of(sperm[index], Part.ACROSOME))):
        if index not in kept:
            continue
        owner, patch = kept.pop(index), patches[index]
        for other, cell in list(kept.items()):
            if is_false_head(cell, owner, patch, um_per_px):
                owner = joined(owner, kept.pop(other), um_per_px)
            else:
                patch = replace(patch, parts=patch.parts * ~parts_under(patch, cell).mask(*HEAD))
        kept[index] = _painted(owner, patch, um_per_px)
    return [kept[index] for index in sorted(kept)]


def _painted(sperm: Sperm, patch: Sperm, um_per_px: float) -> Sperm:
    if not patch.parts.any() or sperm.parts.max() <= max(HEAD):
        return sperm
    sperm = with_head_cut_back(sperm, patch, um_per_px)
    wrapped = patch.parts * parts_under(patch, sperm).mask(*FLAGELLUM)
    if np.count_nonzero(wrapped) * um_per_px**2 < _LEAST_WRAPPED_UM2:
        return sperm
    # A wide midpiece may fill the patch, whose outline must still show on both sides of it.
    reach = max(1, round(_FILM_UM / um_per_px))
    film = cv2.dilate(wrapped, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * reach + 1,) * 2))
    return sperm.over(replace(patch, parts=np.maximum(patch.parts, film)))
