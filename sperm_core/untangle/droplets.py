"""Undoing an engine's mistake: a round droplet of cytoplasm that it took for a head."""

from dataclasses import replace

import cv2
import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import FLAGELLUM, HEAD, Part, Sperm
from sperm_core.preprocess.illumination import optical_density

_MOST_APART_UM = 6.5
"""Between the centres of the head and the droplet."""
_MOST_DENSITY_RATIO = 0.5
_MOST_ANGLE = np.radians(35)
_MOST_STUMP_UM2 = 5.0
_SHARED_TAIL = 0.7
_MIDPIECE_WIDTH_UM = 0.65


def without_false_heads(sperm: list[Sperm], field: StainedField) -> list[Sperm]:
    """Give a pale `head` that lies right behind a dark one to that sperm, as its cytoplasm."""
    centres = np.array([_centre(cell, *HEAD) for cell in sperm])
    apart_um = abs(centres - centres[:, None]) * field.um_per_px
    kept = dict(enumerate(sperm))
    for owner, droplet in np.argwhere((apart_um > 0) & (apart_um < _MOST_APART_UM)).tolist():
        if owner in kept and droplet in kept and _is_droplet(kept[droplet], kept[owner], field):
            kept[owner] = _joined(kept[owner], kept.pop(droplet), field.um_per_px)
    return list(kept.values())


def _is_droplet(droplet: Sperm, owner: Sperm, field: StainedField) -> bool:
    head = _centre(owner, *HEAD)
    backwards = _centre(owner, Part.NUCLEUS) - _centre(owner, Part.ACROSOME)
    if not abs(np.angle((_centre(droplet, *HEAD) - head) * np.conj(backwards))) <= _MOST_ANGLE:
        return False
    fewer, more = sorted((_pixels(cell, *FLAGELLUM) for cell in (owner, droplet)), key=len)
    is_stump = len(fewer) * field.um_per_px**2 <= _MOST_STUMP_UM2
    if not len(more) or not (is_stump or np.isin(fewer, more).mean() >= _SHARED_TAIL):
        return False
    return _head_density(droplet, field) <= _MOST_DENSITY_RATIO * _head_density(owner, field)


def _joined(owner: Sperm, droplet: Sperm, um_per_px: float) -> Sperm:
    """Run the midpiece on from the head, through the droplet, to the flagellum beyond it."""
    parts = np.where(droplet.mask(*HEAD), np.uint8(Part.CYTOPLASM), droplet.parts)
    joined = owner.over(replace(droplet, parts=parts))
    beyond = _pixels(droplet, *FLAGELLUM)
    if len(beyond) <= len(_pixels(owner, *FLAGELLUM)):
        return owner.over(replace(droplet, parts=droplet.mask(*HEAD) * np.uint8(Part.CYTOPLASM)))
    middle = _centre(droplet, *HEAD)
    nearest = beyond[np.argsort(abs(beyond - middle))[: round(0.3 / um_per_px**2) + 1]].mean()
    way = np.array([_centre(owner, *HEAD), middle, nearest]) - complex(joined.left, joined.top)
    corners = np.rint([way.real, way.imag]).T.astype(np.int32, order="C")
    width_px = max(1, round(_MIDPIECE_WIDTH_UM / um_per_px) - 1)
    link = cv2.polylines(np.zeros_like(joined.parts), [corners], False, 1, width_px) > 0
    parts = np.where(link & ~joined.mask(*HEAD), np.uint8(Part.MIDPIECE), joined.parts)
    return replace(joined, parts=parts, flags=(*droplet.flags, Flag.MIDPIECE_END_UNSEEN.value))


def _pixels(sperm: Sperm, *parts: Part) -> np.ndarray:
    """List where in the field these parts are, as x + iy. They must be next to each other."""
    mask = cv2.inRange(sperm.parts, int(min(parts)), int(max(parts)))
    left, top, width, height = cv2.boundingRect(mask)
    rows, columns = np.nonzero(mask[top : top + height, left : left + width])
    return columns + 1j * rows + complex(sperm.left + left, sperm.top + top)


def _centre(sperm: Sperm, *parts: Part) -> complex:
    pixels = _pixels(sperm, *parts)
    return complex(pixels.mean()) if len(pixels) else complex(np.nan)


def _head_density(sperm: Sperm, field: StainedField) -> float:
    pixels = _pixels(sperm, *HEAD)
    colours = field.image[None, pixels.imag.astype(int), pixels.real.astype(int)]
    return float(optical_density(colours, field.glass_at(pixels[0])).mean())
