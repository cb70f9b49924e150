"""Finding residual cytoplasm: a broad patch of stain that the midpiece runs through.

No labels have this class, so no network draws it. It is found in the image, after any engine.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import FLAGELLUM, HEAD, Part, Sperm
from sperm_core.preprocess.illumination import optical_density
from sperm_core.untangle.droplets import without_false_heads

_UM_PER_PX = 0.1
_SIDE_PX = 161
"""Of the window, which has the neck at its centre."""
_SAMPLE_UM = 0.22
_NECK_UM = 4.5
"""Flagellum this near the head is neck or midpiece."""
_LEAST_WIDTH_UM = 1.5
"""Anything narrower is a midpiece, or two tails side by side."""
_SHOULDER_UM = 1.1
"""A patch goes on until it has narrowed to this."""
_FILM_UM = 0.11
_HALO_UM = 0.3
"""A head's own stain is blurred this far beyond its outline."""
_FAINTEST = 0.125
"""As a share of the head's density, so that the strength of the stain does not matter."""
_OWN_QUANTILE = 0.35
_EDGE_LEVEL = 0.4
_REACH_UM = 2.8
"""Cytoplasm starts this near the head, and little of it lies further from the neck."""
_MOST_BEYOND_REACH = 0.15
_MOST_OFF_CENTRE = 0.45
"""In radii of the patch, from its middle to the neck. A disc that only touches has about 0.8."""


@dataclass(frozen=True)
class _Window:
    """A square of the field around one neck, at `_UM_PER_PX`."""

    centre: np.ndarray
    """x and y in the field."""
    field_px: float
    """The field's pixels to one of the window's."""

    def to_field(self, top: int = 0, left: int = 0) -> np.ndarray:
        x, y = self.centre - (left, top) - self.field_px * (_SIDE_PX // 2)
        return np.array([[self.field_px, 0, x], [0, self.field_px, y]])

    def cut(self, image: np.ndarray, top: int = 0, left: int = 0) -> np.ndarray:
        """Cut it out of a mask whose corner lies at (`top`, `left`) in the field."""
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, self.to_field(top, left), (_SIDE_PX,) * 2, flags=flags)


def with_cytoplasm(sperm: list[Sperm], field: StainedField) -> list[Sperm]:
    """Add to each mask the cytoplasm at its neck or midpiece, if it has any."""
    sperm = without_false_heads(sperm, field)
    heads = np.zeros(field.image.shape[:2], np.uint8)
    for cell in sperm:
        heads[cell.box] |= cv2.inRange(cell.parts, int(min(HEAD)), int(max(HEAD)))
    return [_with_own(cell, field, heads) for cell in sperm]


def _with_own(sperm: Sperm, field: StainedField, heads: np.ndarray) -> Sperm:
    neck = _neck(sperm, field.um_per_px)
    # A tight coil is as broad as a droplet, and hides any.
    if neck is None or Flag.TAIL_CLUMPED in sperm.flags:
        return sperm
    window = _Window(neck, _UM_PER_PX / field.um_per_px)
    own = window.cut(sperm.parts, sperm.top, sperm.left)
    patch = _patch(_density(field, window), own, window.cut(heads) > 0)
    return sperm if patch is None else _painted(sperm, patch, window, heads)


def _neck(sperm: Sperm, um_per_px: float) -> np.ndarray | None:
    """Give x and y of the middle of the flagellum's first few µm."""
    step = max(1, int(_SAMPLE_UM / um_per_px))
    sampled = np.ascontiguousarray(sperm.parts[::step, ::step])
    head, flagellum = (
        cv2.findNonZero(cv2.inRange(sampled, int(min(parts)), int(max(parts))))
        for parts in (HEAD, FLAGELLUM)
    )
    if head is None or flagellum is None:
        return None
    points = step * flagellum.reshape(-1, 2)
    distance_um = np.hypot(*(points - step * head.reshape(-1, 2).mean(axis=0)).T) * um_per_px
    near = points[distance_um < distance_um.min() + _NECK_UM / 2]
    return near.mean(axis=0) + np.array([sperm.left, sperm.top])


def _density(field: StainedField, window: _Window) -> np.ndarray:
    """Give the window's optical density, averaged over the colours. It is 0 beyond the field."""
    x, y = window.centre
    side_px = round(_SIDE_PX * window.field_px)
    picture = cv2.getRectSubPix(field.image, (side_px, side_px), (x, y))
    picture = cv2.resize(picture, (_SIDE_PX,) * 2, interpolation=cv2.INTER_LINEAR)
    glass = field.glass_at(complex(x, y))
    density = cv2.transform(optical_density(picture, glass), np.full((1, 3), 1 / 3))
    steps = (np.arange(_SIDE_PX) - _SIDE_PX // 2) * window.field_px
    height, width = field.image.shape[:2]
    inside = np.outer(
        abs(y + steps - height / 2) < height / 2, abs(x + steps - width / 2) < width / 2
    )
    return cv2.GaussianBlur(density * inside, (0, 0), 1)


def _patch(density: np.ndarray, own: np.ndarray, heads: np.ndarray) -> np.ndarray | None:
    """Mark the broad stain that the neck runs through."""
    head = (own > 0) & (own < Part.MIDPIECE)
    to_head_um = _distance_um(head)
    neck = (own >= Part.MIDPIECE) & (to_head_um < _NECK_UM)
    if (midpiece := own == Part.MIDPIECE).any():
        # The tail may curl back past the head.
        neck &= _distance_um(midpiece) <= _LEAST_WIDTH_UM
    if not head.any() or not neck.any():
        return None
    is_clear = _distance_um(heads) > _HALO_UM
    # Haze around the sperm is no part of it.
    density = density - np.median(density[::4, ::4])
    clear = np.where(is_clear, density, 0)
    # Most sperm have none, and a mask shows that much faster than the densities do.
    is_stained = (clear > _FAINTEST * density[head].mean()).view(np.uint8)
    if not cv2.morphologyEx(is_stained, cv2.MORPH_OPEN, _disc(_LEAST_WIDTH_UM))[neck].any():
        return None
    broad = cv2.morphologyEx(clear, cv2.MORPH_OPEN, _disc(_LEAST_WIDTH_UM))
    peak = np.unravel_index(np.argmax(np.where(neck, broad, -np.inf)), broad.shape)
    # A darker midpiece may run through it, so its own density is below the median.
    level = np.quantile(clear[_piece_at(peak, broad >= 0.9 * broad[peak])], _OWN_QUANTILE)
    edge = _EDGE_LEVEL * level
    if broad[peak] <= edge:
        return None
    outline = cv2.morphologyEx((clear > edge).view(np.uint8), cv2.MORPH_OPEN, _disc(_SHOULDER_UM))
    patch = _piece_at(peak, outline)
    if to_head_um[patch].min() > _REACH_UM or not _is_wrapped_round(neck, patch):
        return None
    # A wide midpiece may fill the patch, whose outline must still show on both sides of it.
    patch |= _distance_um(patch & neck) <= _FILM_UM
    return patch | (~is_clear & (_distance_um(patch) <= _HALO_UM + _UM_PER_PX / 2))


def _is_wrapped_round(neck: np.ndarray, patch: np.ndarray) -> bool:
    """Tell cytoplasm from debris, which lies to one side of the neck or goes on far beyond it."""
    to_neck_um = _distance_um(neck)
    middle = np.argwhere(patch).mean(axis=0).round().astype(int)
    radius_um = np.sqrt(patch.sum() / np.pi) * _UM_PER_PX
    is_central = to_neck_um[*middle] <= _MOST_OFF_CENTRE * radius_um
    return bool(is_central and np.mean(to_neck_um[patch] > _REACH_UM) <= _MOST_BEYOND_REACH)


def _piece_at(pixel: tuple[np.intp, ...], mask: np.ndarray) -> np.ndarray:
    labels = cv2.connectedComponents(mask.view(np.uint8))[1]
    return labels == labels[pixel]


def _painted(sperm: Sperm, patch: np.ndarray, window: _Window, heads: np.ndarray) -> Sperm:
    reach = _SIDE_PX * window.field_px / 2
    left, top = (window.centre - reach).clip(0).astype(int).tolist()
    right, bottom = (window.centre + reach).astype(int).tolist()
    is_free = heads[top:bottom, left:right] == 0
    cover = cv2.warpAffine(
        patch.astype(np.float32), window.to_field(top, left), is_free.shape[::-1]
    )
    return sperm.over(Sperm(top, left, ((cover > 0.5) & is_free) * np.uint8(Part.CYTOPLASM)))


def _distance_um(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5) * _UM_PER_PX


def _disc(diameter_um: float) -> np.ndarray:
    reach = round(diameter_um / _UM_PER_PX) // 2
    return (np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= reach + 0.3).view("u1")
