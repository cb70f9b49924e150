"""Checking which fields overlap, and choosing one view of each sperm that several show."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.geometry.curves import from_xy, median
from sperm_core.measure.measurements import Measurements
from sperm_core.overlap.suggest import suggest_shifts
from sperm_core.overlap.view import HEAD_RADIUS_UM, SAME_CUT_HEAD_UM, Place, View

_SAME_HEAD_UM = 1.0
_LEAST_SHARPNESS = 0.9
"""Of the sharpest view's. Equally sharp views give above 0.95, and a blur of 0.16 µm gives 0.85."""
_LEAST_LIKENESS = 0.7
"""Unrelated real fields stay below 0.55, and two views of one place are above 0.8."""
_LEAST_EVIDENCE_UM2 = 40.0
_SAME_TAIL_UM = 0.4


def find_duplicates(views: Sequence[View], um_per_px: float) -> dict[Place, Place]:
    """Find, for each worse view of a sperm, the best view of it."""
    group_of: dict[Place, list[Place]] = {}
    for (first, second), shift in _find_overlaps(views, um_per_px).items():
        for own, other in _same_heads(views[first], views[second], shift, um_per_px):
            places = (first, own), (second, other)
            merged = sorted({p for place in places for p in group_of.get(place, [place])})
            # Two sperm of one field are never the same.
            if len({field for field, _ in merged}) == len(merged):
                group_of |= dict.fromkeys(merged, merged)
    best = {group: _best(views, group) for group in set(map(tuple, group_of.values()))}
    return {place: kept for group, kept in best.items() for place in group if place != kept}


def _same_heads(
    first: View, second: View, shift: np.ndarray, um_per_px: float
) -> list[tuple[int, int]]:
    """Nearest first. The centre of a head that the border cuts lies off its true one."""
    distance_um = np.linalg.norm(first.heads[:, None] + shift - second.heads, axis=2) * um_per_px
    cut = [
        np.array([Flag.HEAD_AT_BORDER in cell.flags for cell in v.sperm], bool)
        for v in (first, second)
    ]
    reach_um = np.where(cut[0][:, None] | cut[1], SAME_CUT_HEAD_UM, _SAME_HEAD_UM)
    pairs = [(int(own), int(other)) for own, other in np.argwhere(distance_um < reach_um)]
    return sorted(pairs, key=lambda pair: distance_um[pair])


def _best(views: Sequence[View], group: Sequence[Place]) -> Place:
    """Choose by how much is in view and in focus, and a person's mask. Defects play no part."""
    sharpness = {(field, number): views[field].sharpness(number) for field, number in group}

    def merit(place: Place) -> tuple[float, ...]:
        view, number = views[place[0]], place[1]
        sperm = view.sperm[number]
        return (
            Flag.POOR_IMAGE not in sperm.flags,
            Flag.HEAD_AT_BORDER not in sperm.flags,
            Flag.MIDPIECE_AT_BORDER not in sperm.flags,
            number in view.by_person,
            sharpness[place] >= _LEAST_SHARPNESS * max(sharpness.values()),
            sperm.tail_length_um is not None,
            sperm.tail_visible_length_um or 0.0,
        )

    return max(group, key=merit)


def _find_overlaps(views: Sequence[View], um_per_px: float) -> dict[tuple[int, int], np.ndarray]:
    """Find the fields that overlap, and what to add to a place in one to reach the other."""
    best: dict[tuple[int, int], tuple[float, np.ndarray]] = {}
    for (first, own), (second, other), shift in suggest_shifts(views, um_per_px):
        ours, theirs = views[first], views[second]
        if not _heads_agree(ours, theirs, shift, um_per_px):
            continue
        # Where the stage seems not to have moved, dust agrees too. So the tails have to.
        has_moved = math.hypot(*shift) * um_per_px > HEAD_RADIUS_UM
        if has_moved or _tails_agree(ours.sperm[own], theirs.sperm[other], shift, um_per_px):
            likeness = _likeness(ours, theirs, own, shift, um_per_px, has_moved)
            if likeness > best.get((first, second), (_LEAST_LIKENESS,))[0]:
                best[first, second] = likeness, shift
    return {pair: shift for pair, (_, shift) in best.items()}


def _tails_agree(
    own: Measurements, other: Measurements, shift: np.ndarray, um_per_px: float
) -> bool:
    if not (own.centreline_x_px and other.centreline_x_px):
        return not (own.centreline_x_px or other.centreline_x_px)
    ours, theirs = (np.array([s.centreline_x_px, s.centreline_y_px]).T for s in (own, other))
    apart_px = abs(from_xy(ours[: len(theirs)] + shift)[:, None] - from_xy(theirs)).min(axis=1)
    return median(apart_px) * um_per_px < _SAME_TAIL_UM


def _without_dust(first: View, second: View) -> tuple[np.ndarray, np.ndarray]:
    """Take away what both show at the same place."""
    ours, theirs = first.detail, second.detail
    if ours.shape != theirs.shape:
        return ours, theirs
    dust = cv2.min(cv2.max(ours, cv2.min(theirs, 0)), cv2.max(theirs, 0))
    return ours - dust, theirs - dust


def _heads_agree(first: View, second: View, shift: np.ndarray, um_per_px: float) -> bool:
    """Test quickly whether most heads that both fields would show are in both."""
    margin = HEAD_RADIUS_UM / um_per_px
    right, bottom = second.shape[1] - margin, second.shape[0] - margin
    moved = from_xy(first.heads + shift).tolist()
    shared = [head for head in moved if margin < head.real < right and margin < head.imag < bottom]
    near = abs(np.array(shared)[:, None] - from_xy(second.heads)) < SAME_CUT_HEAD_UM / um_per_px
    return 2 * int(np.count_nonzero(near.any(axis=1))) >= len(shared)


def _likeness(
    first: View, second: View, head: int, shift: np.ndarray, um_per_px: float, has_moved: bool
) -> float:
    """Correlate the area that both would show, without the head that suggested it."""
    scale, offset = second.shrink / first.shrink, shift * second.shrink
    offset += (scale - 1) / 2
    last = np.array([first.detail.shape[::-1], second.detail.shape[::-1]]) - 1
    left, top = np.maximum(np.ceil((1 - offset) / scale), 1).astype(int).tolist()
    right, bottom = np.minimum((last[1] - offset) / scale, last[0]).astype(int).tolist()
    thumbnail_um = 2 * um_per_px / first.shrink.sum()
    head_x, head_y = ((first.heads[head] + 0.5) * first.shrink - 0.5).tolist()
    x = np.arange(left, right, dtype=np.float32) - head_x
    y = np.arange(top, bottom, dtype=np.float32) - head_y
    around = x**2 > float(HEAD_RADIUS_UM / thumbnail_um) ** 2 - y[:, None] ** 2
    if np.count_nonzero(around) * thumbnail_um**2 < _LEAST_EVIDENCE_UM2:
        return 0.0
    ours, theirs = _without_dust(first, second) if has_moved else (first.detail, second.detail)
    warp = np.array([[scale[0], 0, 0], [0, scale[1], 0]])
    warp[:, 2] = offset + scale * (left, top)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    theirs = (cv2.warpAffine(theirs, warp, around.shape[::-1], flags=flags) * around).ravel()
    ours = (ours[top:bottom, left:right] * around).ravel()
    return float(ours.dot(theirs)) / (math.sqrt(ours.dot(ours) * theirs.dot(theirs)) + 1e-6)
