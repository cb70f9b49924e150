"""Heads, dye and tails among SAM's masks: Shi et al. (2025), Eq. 9 to 11."""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.stains import STAIN_PROFILES
from sperm_core.engines.settings import SegmentSettings
from sperm_core.engines.speheatal.enhance import UM_PER_PX, blurred, darkness

_MIN_SATURATION = 0.14
"""Anything greyer has no hue."""
_HEAD_AREA_UM2 = (4.0, 30.0)
_MIN_RELATIVE_DENSITY = 0.3
"""Diff-Quik gives debris the hue of heads, but a nucleus takes up several times more of it."""
_MIN_DYE_DENSITY = 0.08
"""SAM also outlines bare glass."""
_MAX_OVERLAP = 0.3


@dataclass(frozen=True, eq=False)
class Mask:
    """One connected region, cropped to its box."""

    box: tuple[slice, slice]
    inside: np.ndarray
    quality: float
    """The IoU that SAM expects it to have."""

    def values(self, image: np.ndarray) -> np.ndarray:
        return image[self.box][self.inside]


def shape_index(inside: np.ndarray) -> float:
    """Eq. 9: the share of its smallest enclosing circle that a mask fills."""
    radius = cv2.minEnclosingCircle(cv2.findNonZero(inside.astype(np.uint8)))[1] + 0.5
    return np.count_nonzero(inside) / (np.pi * radius**2)


def colour_index(density: np.ndarray, hues_deg: tuple[float, float]) -> float:
    """Eq. 10: the share of these pixels that have the head's hue."""
    hue, saturation, _ = cv2.cvtColor(np.exp(-density)[None], cv2.COLOR_RGB2HSV)[0].T
    first, last = hues_deg
    in_range = (hue - first) % 360 <= (last - first if first < last else last - first + 360)
    return float(np.mean(in_range & (saturation > _MIN_SATURATION)))


def sort_masks(
    masks: list[Mask], density: np.ndarray, stain: str, settings: SegmentSettings
) -> tuple[list[Mask], list[Mask]]:
    """Eq. 11: the heads, best first, and the dye. Tails are left to CON2DIS."""
    given_hues = settings.head_hue_from_deg, settings.head_hue_to_deg
    hues = given_hues if any(given_hues) else STAIN_PROFILES[stain].head_hue_deg
    colour, grey = blurred(density, UM_PER_PX), darkness(density)
    clumps = [mask for mask in masks if shape_index(mask.inside) > settings.shape_threshold]
    clumps.sort(key=lambda mask: -mask.quality)
    coloured = [
        mask
        for mask in clumps
        if _is_head_sized(mask, grey.shape)
        and colour_index(mask.values(colour), hues) > settings.colour_threshold
    ]
    heads = _well_stained(_apart(coloured, grey.shape), grey)
    stained = [mask for mask in clumps if np.median(mask.values(grey)) > _MIN_DYE_DENSITY]
    others = [mask for mask in stained if mask not in heads]
    return heads, _apart(heads + others, grey.shape)[len(heads) :]


def _is_head_sized(mask: Mask, shape: tuple[int, ...]) -> bool:
    least, most = _HEAD_AREA_UM2
    is_cut = any(s.start == 0 or s.stop == n for s, n in zip(mask.box, shape, strict=True))
    return (least / 2 if is_cut else least) <= mask.inside.sum() * UM_PER_PX**2 <= most


def _apart(masks: list[Mask], shape: tuple[int, ...]) -> list[Mask]:
    """SAM offers a head, its nucleus, and the head with its neck. The first of them is kept."""
    taken, kept = np.zeros(shape, bool), []
    for mask in masks:
        if mask.values(taken).mean() <= _MAX_OVERLAP:
            taken[mask.box] |= mask.inside
            kept.append(mask)
    return kept


def _well_stained(heads: list[Mask], grey: np.ndarray) -> list[Mask]:
    nuclei = [np.percentile(head.values(grey), 90) for head in heads]
    least = _MIN_RELATIVE_DENSITY * np.median(nuclei or [0])
    return [head for head, nucleus in zip(heads, nuclei, strict=True) if nucleus >= least]
