"""A second head: one with no tail of its own, whose neck joins that of another."""

import numpy as np

from sperm_core.engines.parts.joins.graph import rear_of
from sperm_core.engines.parts.maps import PartMaps
from sperm_core.geometry.curves import unit
from sperm_core.geometry.tubes import STEP_UM, Tube
from sperm_core.untangle.heads import Head

_NECK_UM = 7.0
"""Two heads part from their common tail within this distance."""
_LEAST_TAIL_UM = 12.0
_MOST_GAP_UM = 1.2
_SAME_LINE_UM = 0.3
_LEAST_ANGLE = np.radians(65)
"""Between the tail and the way to the second head. One that lies on the midpiece is no twin."""
_LEAST_POLARITY = 0.15
_LEAST_SIZE_RATIO = 0.5


def second_heads(maps: PartMaps, heads: list[Head], tubes: list[Tube | None]) -> dict[int, int]:
    """Give for each second head the place of the first, in `heads`."""
    centres = np.array([head.centre for head in heads])
    found: dict[int, int] = {}
    for first, tube in enumerate(tubes):
        if tube is None or len(tube.points) * STEP_UM < _LEAST_TAIL_UM or first in found:
            continue
        for second in np.flatnonzero(abs(centres - centres[first]) < _NECK_UM).tolist():
            is_free = second != first and second not in (*found, *found.values())
            if is_free and _is_twin(maps, heads[first], tube, heads[second], tubes[second]):
                found[second] = first
    return found


def _is_twin(maps: PartMaps, first: Head, tail: Tube, second: Head, own: Tube | None) -> bool:
    rear = rear_of(maps, second)
    if abs(rear) < _LEAST_POLARITY or second.mask.sum() < _LEAST_SIZE_RATIO * first.mask.sum():
        return False
    steps = round(_NECK_UM / STEP_UM)
    neck, end = tail.points[:steps], second.rim(np.array([second.centre + rear]))[0]
    if own is not None and len(own.points) <= steps:
        end = own.points[-1]
    elif own is not None:
        # It may have been given the very same tail.
        apart_um = abs(own.points[steps // 2 :: 10, None] - tail.points).min(axis=1)
        if (apart_um > _SAME_LINE_UM).any():
            return False
    meeting = neck[abs(neck - end).argmin()]
    angle = abs(np.angle((second.centre - meeting) / unit(neck[-1] - neck[0])))
    return bool(abs(meeting - end) <= _MOST_GAP_UM and angle >= _LEAST_ANGLE)
