"""A second tail: a long stretch of centreline that no head has taken, and that starts at a neck."""

from collections.abc import Iterator

import numpy as np

from sperm_core.engines.parts.joins.pieces import STEP_UM as BRANCH_STEP_UM
from sperm_core.engines.parts.maps import FLOW, PartMaps, channels_at
from sperm_core.geometry.curves import evenly_spaced, tangents, unit
from sperm_core.geometry.tubes import STEP_UM, Tube

_LEAST_LENGTH_UM = 12.0
_STEM_UM = (2.5, 8.0)
"""Where along the first tail's tube the second may leave it."""
_MOST_GAP_UM = 1.6
_MOST_ANGLE = np.radians(60)
_LEAST_FLOW = 0.3
_CROSSING_UM = 2.5
_LOST_UM = 5.0
_STEPS_AHEAD = round(2 / BRANCH_STEP_UM)
_RADIUS_UM = 0.22


def second_tails(
    maps: PartMaps, free: list[np.ndarray], tubes: list[Tube | None]
) -> dict[int, Tube]:
    """Give each second tail among the `free` branches, by the place of its first in `tubes`."""
    lines = list(_long_lines(maps, free))
    traced = {place: tube.points for place, tube in enumerate(tubes) if tube is not None}
    if not lines or not traced:
        return {}
    places, ends = np.array(list(traced)), np.array([points[[0, -1]] for points in traced.values()])
    others = np.concatenate([branch for branch in free if len(branch) > _STEPS_AHEAD])
    first, last = (round(um / STEP_UM) for um in _STEM_UM)
    found = {}
    for line in lines:
        heading, to_ends_um = complex(unit(line[_STEPS_AHEAD] - line[0])), abs(ends - line[0])
        for place in places[to_ends_um[:, 0] < 2 * _STEM_UM[1]].tolist():
            points, stem = traced[place], traced[place][first:last]
            if len(points) < 2 * last or abs(points[:last] - line[0]).min() > _MOST_GAP_UM:
                continue
            is_along = abs(np.angle(heading / (stem[-1] - stem[0]))) <= _MOST_ANGLE
            # A tail whose trace was lost here goes on as this line.
            is_anothers = (to_ends_um[places != place] < _LOST_UM).any()
            # A tail that only crosses goes on behind the line's start.
            behind = line[0] - np.array([[_CROSSING_UM], [2 * _CROSSING_UM]]) * heading
            if is_along and not is_anothers and abs(others - behind).min() >= _MOST_GAP_UM:
                fork = stem[abs(stem - (line[0] - heading)).argmin()]
                ahead = line[((line - fork) / heading).real.clip(max=1).argmax() :]
                axis = evenly_spaced(np.append(fork, ahead), STEP_UM)
                found[place] = Tube(axis, np.full(len(axis), _RADIUS_UM), 0)
    return found


def _long_lines(maps: PartMaps, branches: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Give the long branches whose direction is clear, each running from head to tip."""
    for branch in branches:
        if len(branch) * BRANCH_STEP_UM >= _LEAST_LENGTH_UM:
            x, y = channels_at(maps, branch, FLOW)
            flow = np.mean(((x + 1j * y) / tangents(branch)).real)
            if abs(flow) >= _LEAST_FLOW:
                yield branch if flow > 0 else branch[::-1]
