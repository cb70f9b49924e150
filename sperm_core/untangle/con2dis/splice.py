"""Splicing heads and tail pieces end to end: Shi et al. (2025), Eq. 8 and 12."""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from sperm_core.curves import arc_lengths, unit
from sperm_core.untangle.curves import Trace, xy
from sperm_core.untangle.heads import Head

_MAX_ANGLE = np.radians(35)
"""The paper's λ2."""
_NEAR_UM = 2.5
"""The paper's λ1, 30 px. A longer gap is spliced only between ends that nothing nearer wants."""
_TANGENT_UM = 1.5
_SIDESTEP_UM = 1.0
_LOOSE_END_CERTAINTY = 0.4


def splice(heads: list[Head], pieces: list[np.ndarray], distance_um: float) -> list[Trace]:
    """Each head's tail, from pieces whose ends are at most `distance_um` apart.

    A head counts as the major axis of its ellipse. Line i has the ends 2i and 2i + 1.
    """
    if not heads:
        return []
    axes = [head.centre + np.array([-1, 1]) * head.axis * head.half_length_um for head in heads]
    lines = axes + pieces
    partner = _match(_candidates(lines, distance_um), len(heads), len(lines))
    line_of_point = np.repeat(np.arange(len(lines)), list(map(len, lines)))
    tree = KDTree(xy(np.concatenate(lines)))

    traces = []
    for head, axis in enumerate(axes):
        end = 2 * head + (2 * head not in partner)
        route, own = [axis[[end % 2]]], {head}
        while end in partner:
            line, backwards = divmod(partner[end], 2)
            route.append(lines[line][:: -1 if backwards else 1])
            own.add(line)
            end = partner[end] ^ 1
        points = np.concatenate(route) if route[1:] else np.empty(0, complex)
        # A tail that ends beside another piece may well go on there.
        loose_ends = points[-1:] if len(points) else axis
        beside = np.concatenate(tree.query_ball_point(xy(loose_ends), _TANGENT_UM)).astype(int)
        alone = own.issuperset(line_of_point[beside].tolist())
        traces.append(Trace(points, 1.0 if alone else _LOOSE_END_CERTAINTY))
    return traces


def _match(pairs: np.ndarray, n_heads: int, n_lines: int) -> dict[int, int]:
    """The partner of each spliced end. Pairs are taken in order."""
    partner: dict[int, int] = {}
    # All heads start in one set, so that no splice closes a ring or joins two heads.
    chains = DisjointSet(range(n_lines))
    for head in range(n_heads):
        chains.merge(0, head)
    for first, second in pairs.tolist():
        has_tail = first // 2 < n_heads and first ^ 1 in partner
        free = not (has_tail or first in partner or second in partner)
        if free and chains.merge(first // 2, second // 2):
            partner[first], partner[second] = second, first
    return partner


def _candidates(lines: list[np.ndarray], distance_um: float) -> np.ndarray:
    """Pairs of ends that may be spliced, the lower number first, from best to worst."""
    inwards = [line[::step] for line in lines for step in (1, -1)]
    ends = np.array([line[0] for line in inwards])
    outwards = unit(ends - [np.interp(_TANGENT_UM, arc_lengths(line), line) for line in inwards])
    pairs = KDTree(xy(ends)).query_pairs(distance_um, output_type="ndarray")
    first, second = pairs.T
    angles = abs(np.angle(-outwards[first] / outwards[second]))
    # Slopes alone would splice parallel neighbours: the ends must also face each other.
    gap = (ends[second] - ends[first]) / unit(outwards[first] - outwards[second])
    facing = abs(np.angle(gap + _SIDESTEP_UM / np.tan(_MAX_ANGLE))) < _MAX_ANGLE
    order = np.lexsort((second, first, angles, np.maximum(abs(gap), _NEAR_UM)))
    return pairs[order[((angles < _MAX_ANGLE) & facing)[order]]]
