"""Which ends may be spliced, and in what order: Shi et al. (2025), Eq. 8 and 12.

A head counts as the major axis of its ellipse. Line i has the ends 2i and 2i + 1, heads first.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from sperm_core.geometry.curves import arc_lengths, unit, xy
from sperm_core.untangle.heads import Head

_NEAR_UM = 2.5
"""The paper's λ1, 30 px."""
_MAX_ANGLE = np.radians(35)
"""The paper's λ2."""
_TANGENT_UM = 2.0
_CURL_UM = 0.5
_SIDESTEP_UM = 1.0
_TOUCHING_UM = 1.5
_MIN_POLARITY_UM = 0.1
_RADIANS_PER_UM = 0.1
"""Between equal angles, the shorter gap wins."""


def ranked_pairs(
    heads: list[Head], rears: Sequence[complex], lines: list[np.ndarray], distance_um: float
) -> np.ndarray:
    """List pairs of ends, the lower number first, from best to worst.

    First come those within λ1 and λ2, as in the paper. Ends that these leave free may be spliced
    if they touch, at any angle, and then if they are in line across a longer gap. A head's pale
    pole comes last.
    """
    inwards = [line[::step] for line in lines for step in (1, -1)]
    ends = np.array([line[0] for line in inwards])
    outwards = np.array([_outwards(line) for line in inwards])
    pairs = KDTree(xy(ends)).query_pairs(distance_um, output_type="ndarray")
    first, second = pairs.T
    angle = abs(np.angle(-outwards[first] / outwards[second]))
    # Slopes alone would splice parallel neighbours: the ends must also face each other.
    gap = (ends[second] - ends[first]) / unit(outwards[first] - outwards[second])
    facing = abs(np.angle(gap + _SIDESTEP_UM / np.tan(_MAX_ANGLE))) < _MAX_ANGLE
    in_line = (angle < _MAX_ANGLE) & facing

    touching = abs(gap) < _TOUCHING_UM
    at_front = np.zeros(len(pairs), bool)
    for number, (head, rear) in enumerate(zip(heads, rears, strict=True)):
        own = np.flatnonzero(first // 2 == number)
        there, pole = ends[second[own]], outwards[first[own]]
        is_this_pole = ((there - head.centre) / pole).real > 0
        touching[own] = is_this_pole & (abs(there - head.rim(there)) < _TOUCHING_UM)
        at_front[own] = (rear / pole).real < -_MIN_POLARITY_UM

    rank = np.select([in_line & (abs(gap) < _NEAR_UM), touching], [0, 1], 2)
    cost = np.where(rank < 2, angle + _RADIANS_PER_UM * abs(gap), abs(gap))
    order = np.lexsort((second, first, cost, rank, at_front))
    return pairs[order[(in_line | touching)[order]]]


def _outwards(line: np.ndarray) -> complex:
    """Find the direction in which a line leaves its first point, past the curl at its very end."""
    arc = arc_lengths(line)
    skip = min(_CURL_UM, arc[-1] / 4)
    near, far = np.interp([skip, skip + _TANGENT_UM], arc, line)
    return complex(unit(near - far))
