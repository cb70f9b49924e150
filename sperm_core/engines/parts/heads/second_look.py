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
_HEADS_AT_ONCE = 8
_NOT_A_SPERM = -1.0
"""A logit. It leans towards keeping, because the heads that look like dirt are abnormal ones."""
_REACH_PX = 82
"""From a head's centre to the far corners of its crop."""
_FADE_PX = 8
_SURE_LEAD = 0.15
_OWN_PX, _OTHERS_PX = 12, 4
_SPARE_PX = 4
_CORNERS = np.array([(x, y, 1) for x in (0, CROP_SHAPE[1]) for y in (0, CROP_SHAPE[0])]).T

_rows, _columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) for side in CROP_SHAPE)
_WINDOW = np.clip((np.minimum.outer(_rows, _columns) - 1) / _FADE_PX, 0, 1).astype(np.float32)


def poses_of(maps: PartMaps) -> tuple[list[Head], list[Pose]]:
    """Find the heads in the field network's maps, and how each lies."""
    heads = find_heads(maps, _MIN_HEAD_UM2)
    corners = [np.array([head.box[0].start, head.box[1].start]) for head in heads]
    return heads, [
        find_pose(maps.channels, np.argwhere(head.mask) + corner)
        for head, corner in zip(heads, corners, strict=True)
    ]


def look_again(maps: PartMaps, density: np.ndarray, network: HeadLogits) -> None:
    """Redraw every head in `maps`, and rub out those that are not a sperm's."""
    heads, poses = poses_of(maps)
    numbers = number_heads(maps, heads)
    for first in range(0, len(heads), _HEADS_AT_ONCE):
        batch = poses[first : first + _HEADS_AT_ONCE]
        crops = np.stack([relative_density(cut_crop(density, pose)) for pose in batch])[:, None]
        logits, sperm_logits = network(np.concatenate([crops, crops[:, :, ::-1]]))
        upright, mirrored = np.split(softmax(logits, axis=1), 2)
        parts, is_sperm = (upright + mirrored[:, :, ::-1]) / 2, sperm_logits.reshape(2, -1).mean(0)
        for index, pose in enumerate(batch):
            refined = parts[index] if is_sperm[index] > _NOT_A_SPERM else None
            _redraw(maps.channels, numbers, first + index + 1, pose, refined)


def _redraw(
    channels: np.ndarray, numbers: np.ndarray, number: int, pose: Pose, parts: np.ndarray | None
) -> None:
    """Blend one crop's parts into the maps, and leave every other head as it is."""
    top, left = (max(0, round(at) - _REACH_PX) for at in (pose.centre.imag, pose.centre.real))
    box = np.s_[top : top + 2 * _REACH_PX, left : left + 2 * _REACH_PX]
    numbers, channels = numbers[box], channels[:, *box]
    to_own, to_others = (
        cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)
        for mask in (numbers == number, (numbers > 0) & (numbers != number))
    )
    is_own = to_own < np.minimum(to_others, _OWN_PX)
    if parts is None:
        channels[:, is_own & (to_own < _OTHERS_PX)] = 0
        return

    to_box = pose.to_field() - [[0, 0, left], [0, 0, top]]
    # Only the pixels under the crop change, and they are half of the box.
    corners = to_box @ _CORNERS
    first = np.maximum(corners.min(axis=1).astype(int) - _SPARE_PX, 0)
    last = corners.max(axis=1).astype(int) + _SPARE_PX
    under = np.s_[first[1] : last[1], first[0] : last[0]]
    channels, is_own, to_others = channels[:, *under], is_own[under], to_others[under]
    to_box[:, 2] -= first
    size = is_own.shape[::-1]
    weight = cv2.warpAffine(_WINDOW, to_box, size)
    seen = np.stack([cv2.warpAffine(part, to_box, size, flags=cv2.INTER_CUBIC) for part in parts])
    seen[0] = 1 - seen[0]
    # Only the field network finds heads: away from this one, the crop speaks of tails alone.
    no_head = seen[1 : Part.MIDPIECE].sum(axis=0) < 0.1
    weight *= is_own | (no_head & (to_others > _OTHERS_PX))
    old = channels[PARTS]
    _share_vacuoles(seen, old[Part.VACUOLE] / LEVELS)
    old[:] = np.rint(old + weight * (seen.clip(0, 1) * LEVELS - old))


def _share_vacuoles(parts: np.ndarray, first_opinion: np.ndarray) -> None:
    """Give the field network, which sees colour, half a say in the vacuoles of the acrosome.

    One vacuole in the nucleus makes a sperm abnormal, so there the steadier network decides.
    """
    body = parts[Part.ACROSOME : Part.MIDPIECE]
    acrosome, nucleus = (cv2.GaussianBlur(part, (0, 0), 3) for part in body)
    say = np.clip((acrosome - nucleus) / _SURE_LEAD, 0, 1) / 2
    change = say * (first_opinion - parts[Part.VACUOLE])
    parts[Part.VACUOLE] += change
    parts[Part.ACROSOME] -= change
