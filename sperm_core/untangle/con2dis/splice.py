"""Splicing heads and tail pieces end to end: Shi et al. (2025), Eq. 8 and 12."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from sperm_core.geometry.curves import arc_lengths, xy
from sperm_core.untangle.con2dis.pairs import ranked_pairs
from sperm_core.untangle.heads import Head, Trace

_MAX_TAIL_UM = 60.0
"""A longer chain of pieces is more than one flagellum."""
_BESIDE_UM = 1.5
_SCRAP_UM = 2.5
_LOOSE_END_CERTAINTY = 0.4


def splice(
    heads: list[Head], pieces: list[np.ndarray], distance_um: float, rears: Sequence[complex] = ()
) -> list[Trace]:
    """Splice each head's tail, from pieces whose ends are at most `distance_um` apart.

    `rears` points from each head's centre towards its nucleus, in µm, and is 0 where unknown.
    """
    if not heads:
        return []
    axes = [head.centre + np.array([-1, 1]) * head.axis * head.half_length_um for head in heads]
    lines = axes + pieces
    partner = _match(
        ranked_pairs(heads, rears or [0] * len(heads), lines, distance_um), len(heads), lines
    )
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
        # A scrap at the tip is more often dirt than tail, and would make the tail look bent.
        while len(route) > 2 and arc_lengths(route[-1])[-1] < _SCRAP_UM:
            route.pop()
        points = np.concatenate(route) if route[1:] else np.empty(0, complex)
        # A tail that ends beside another piece may well go on there.
        loose_ends = points[-1:] if len(points) else axis
        beside = np.concatenate(tree.query_ball_point(xy(loose_ends), _BESIDE_UM)).astype(int)
        alone = own.issuperset(line_of_point[beside].tolist())
        traces.append(Trace(points, 1.0 if alone else _LOOSE_END_CERTAINTY))
    return traces


def _match(pairs: np.ndarray, n_heads: int, lines: list[np.ndarray]) -> dict[int, int]:
    """Find the partner of each spliced end. Pairs are taken in order."""
    partner: dict[int, int] = {}
    chains = DisjointSet(range(len(lines)))
    lengths = [0.0] * n_heads + [arc_lengths(line)[-1] for line in lines[n_heads:]]
    for first, second in pairs.tolist():
        has_tail = first // 2 < n_heads and first ^ 1 in partner
        if has_tail or first in partner or second in partner:
            continue
        joined = chains.subset(first // 2) | chains.subset(second // 2)
        is_one_sperm = (
            sum(line < n_heads for line in joined) <= 1
            and sum(lengths[line] for line in joined) <= _MAX_TAIL_UM
        )
        # A merge fails if it would close a ring.
        if is_one_sperm and chains.merge(first // 2, second // 2):
            partner[first], partner[second] = second, first
    return partner
