"""Redrawing each head and neck in the maps, from a crop that the head network looks at.

The field network sees a head at any angle and in the lab's own colours, and its edges move with
both. The head network sees it upright and colourless, together with its mirror image.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from scipy.special import softmax

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.heads.crops import (
    CROP_SHAPE,
    Pose,
    cut_crop,
    find_pose,
    relative_density,
)
from sperm_core.engines.parts.heads.find import find_heads, number_heads
from sperm_core.engines.parts.maps import LEVELS, PARTS, PartMaps
from sperm_core.untangle.heads import Head

HeadLogits = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From crops x 1 x height x width, the logits of each pixel's part and of each being a sperm."""

_MIN_HEAD_UM2 = 1.5
_LEAST_HEAD = 0.2
"""The field network is unsure of heads that are dark throughout. The head network decides."""
_HEADS_AT_ONCE = 8
_NOT_A_SPERM = -1.0
"""A logit. It leans towards keeping, because the heads that look like dirt are abnormal ones."""
_FADE_PX = 8
_SURE_LEAD = 0.15
_SURE_NECK = 0.7
_OWN_PX, _OTHERS_PX = 12, 4
_CORNERS = np.array([(x, y, 1) for x in (0, CROP_SHAPE[1]) for y in (0, CROP_SHAPE[0])]).T

_rows, _columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) for side in CROP_SHAPE)
_WINDOW = np.clip((np.minimum.outer(_rows, _columns) - 1) / _FADE_PX, 0, 1).astype(np.float32)


def poses_of(maps: PartMaps) -> tuple[list[Head], list[Pose]]:
    """Find the heads in the field network's maps, and how each lies."""
    heads = find_heads(maps, _MIN_HEAD_UM2, _LEAST_HEAD)
    return heads, [find_pose(maps.channels, _surest_pixels(maps, head)) for head in heads]


def _surest_pixels(maps: PartMaps, head: Head) -> np.ndarray:
    """Leave out the doubtful fringe, unless that is most of the head."""
    is_sure = head.mask & (maps.channels[1 : Part.MIDPIECE, *head.box].sum(axis=0) > LEVELS // 2)
    mask = is_sure if 2 * is_sure.sum() > head.mask.sum() else head.mask
    return np.argwhere(mask) + np.array([head.box[0].start, head.box[1].start])


def look_again(maps: PartMaps, density: np.ndarray, network: HeadLogits) -> None:
    """Redraw every head in `maps`, and rub out those that are not a sperm's."""
    heads, poses = poses_of(maps)
    numbers = number_heads(maps, heads)
    places = [place for place, head in enumerate(heads) if _may_matter(maps, head)]
    for first in range(0, len(places), _HEADS_AT_ONCE):
        batch = places[first : first + _HEADS_AT_ONCE]
        crops = np.stack([relative_density(cut_crop(density, poses[n])) for n in batch])[:, None]
        logits, sperm_logits = network(np.concatenate([crops, crops[:, :, ::-1]]))
        upright, mirrored = np.split(softmax(logits, axis=1), 2)
        parts, is_sperm = (upright + mirrored[:, :, ::-1]) / 2, sperm_logits.reshape(2, -1).mean(0)
        for index, place in enumerate(batch):
            if is_sperm[index] > _NOT_A_SPERM:
                _redraw(maps.channels, numbers, place + 1, poses[place], parts[index])
            else:
                _rub_out(maps.channels, numbers, place + 1, heads[place])


def _may_matter(maps: PartMaps, head: Head) -> bool:
    """Far from the core only dirt matters, which could take another's tail. Dirt has no neck."""
    if maps.core.is_near(head.centre):
        return True
    return bool(maps.channels[Part.MIDPIECE][_around(head)].max() < _SURE_NECK * LEVELS)


def _around(head: Head) -> tuple[slice, ...]:
    return tuple(slice(max(0, side.start - _OWN_PX), side.stop + _OWN_PX) for side in head.box)


def _rub_out(channels: np.ndarray, numbers: np.ndarray, number: int, head: Head) -> None:
    box = _around(head)
    to_own, to_others = _distances_px(numbers[box], number)
    channels[:, *box][:, to_own < np.minimum(to_others, _OTHERS_PX)] = 0


def _redraw(
    channels: np.ndarray, numbers: np.ndarray, number: int, pose: Pose, parts: np.ndarray
) -> None:
    """Blend one crop's parts into the maps, and leave every other head as it is."""
    corners = (pose.to_field() @ _CORNERS).astype(int)
    left, top = np.maximum(corners.min(axis=1) - _OTHERS_PX, 0)
    right, bottom = corners.max(axis=1) + _OTHERS_PX
    old = channels[PARTS, top:bottom, left:right]
    to_own, to_others = _distances_px(numbers[top:bottom, left:right], number)
    to_box, size = pose.to_field() - [[0, 0, left], [0, 0, top]], to_own.shape[::-1]
    # Three channels at once take half the time.
    threes = [
        cv2.warpAffine(cv2.merge(list(three)), to_box, size, flags=cv2.INTER_CUBIC)
        for three in (parts[:3], parts[3:])
    ]
    seen = np.array([part for three in threes for part in cv2.split(three)])
    seen[0] = 1 - seen[0]
    is_own = to_own < np.minimum(to_others, _OWN_PX)
    # Only the field network finds heads: away from this one, the crop speaks of tails alone.
    no_head = seen[1 : Part.MIDPIECE].sum(axis=0) < 0.1
    weight = cv2.warpAffine(_WINDOW, to_box, size) * (is_own | (no_head & (to_others > _OTHERS_PX)))
    _share_vacuoles(seen, old[Part.VACUOLE] / np.float32(LEVELS))
    before = old.astype(np.float32)
    old[:] = np.rint(before + weight * (seen.clip(0, 1) * LEVELS - before))


def _distances_px(numbers: np.ndarray, number: int) -> list[np.ndarray]:
    """Measure from each pixel to this head, and to the nearest other."""
    away = numbers != number, (numbers == 0) | (numbers == number)
    return [cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5) for mask in away]


def _share_vacuoles(parts: np.ndarray, first_opinion: np.ndarray) -> None:
    """Give the field network, which sees colour, half a say in the vacuoles of the acrosome.

    One vacuole in the nucleus makes a sperm abnormal, so there the steadier network decides.
    """
    lead = cv2.GaussianBlur(parts[Part.ACROSOME] - parts[Part.NUCLEUS], (0, 0), 3)
    say = np.clip(lead / _SURE_LEAD, 0, 1) / 2
    change = say * (first_opinion - parts[Part.VACUOLE])
    parts[Part.VACUOLE] += change
    parts[Part.ACROSOME] -= change
