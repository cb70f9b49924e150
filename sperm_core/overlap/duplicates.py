"""Choosing one view of each sperm that several fields show."""

from collections.abc import Sequence

import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.overlap.verify import find_overlaps
from sperm_core.overlap.view import SAME_CUT_HEAD_UM, Place, View

_SAME_HEAD_UM = 1.0
_LEAST_SHARPNESS = 0.9
"""Of the sharpest view's. Equally sharp views give above 0.95, and a blur of 0.16 µm gives 0.85."""


def find_duplicates(views: Sequence[View], um_per_px: float) -> dict[Place, Place]:
    """Find, for each worse view of a sperm, the best view of it."""
    group_of: dict[Place, list[Place]] = {}
    for (first, second), shift in find_overlaps(views, um_per_px).items():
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
