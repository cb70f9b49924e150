"""The joins that a tail could make from one node to the next."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.joins.pieces import Looks, Pieces, describe_nodes
from sperm_core.engines.parts.maps import (
    CENTRELINE,
    FLOW,
    LEVELS,
    N_ORIENTATIONS,
    TIP,
    PartMaps,
    channels_at,
)
from sperm_core.geometry.curves import bridges, tangents, unit, xy
from sperm_core.geometry.sampling import border_distance_um
from sperm_core.untangle.heads import Head

_CONSIDERED = 48
_JOINS_PER_PIECE = 7
_JOINS_PER_HEAD = 10
_BRIDGE_SAMPLES = 8
_ORIENTATIONS = (1j ** (np.arange(N_ORIENTATIONS) * 2 / N_ORIENTATIONS)).astype("c8")[:, None, None]


@dataclass(frozen=True, eq=False)
class Joins:
    """Each from the exit of a node to the entry of a piece."""

    source: np.ndarray
    target: np.ndarray
    start: np.ndarray
    leaving: np.ndarray
    end: np.ndarray
    arriving: np.ndarray

    def __getitem__(self, which: np.ndarray) -> Joins:
        return Joins(*(column[which] for column in self.columns()))

    def columns(self) -> tuple[np.ndarray, ...]:
        return self.source, self.target, self.start, self.leaving, self.end, self.arriving

    @cached_property
    def gap_um(self) -> np.ndarray:
        return abs(self.end - self.start)

    def turns(self) -> np.ndarray:
        """2 x joins: the angles into the straight line across the gap, and out of it."""
        # The direction of a very short gap is noise, so it leans to that of the two pieces.
        across = unit(self.end - self.start + 0.15 * (self.leaving + self.arriving))
        return np.angle([across * self.leaving.conj(), self.arriving * across.conj()])

    def bridges(self, n_points: int) -> np.ndarray:
        """Give joins x points on a smooth curve across each gap, ends aside."""
        t = (np.arange(n_points)[:, None] + 0.5) / n_points
        return bridges(self.start, self.leaving, self.end, self.arriving, t).T


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are numbered pieces first, then heads."""

    pieces: Pieces
    heads: list[Head]
    looks: Looks
    joins: Joins
    """Sorted by source. Each node's first join leads to itself, and means that the tail ends."""
    join_features: np.ndarray

    def options(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List every join out of these nodes: its node's position in `nodes`, and its number."""
        owner, rank = self._has_join.take(nodes, axis=0).nonzero()
        return owner, self._first_joins[nodes][owner] + rank

    @cached_property
    def _first_joins(self) -> np.ndarray:
        return (self.joins.source == self.joins.target).nonzero()[0]

    @cached_property
    def _has_join(self) -> np.ndarray:
        return np.arange(1 + _JOINS_PER_HEAD) < np.bincount(self.joins.source)[:, None]


def build_graph(maps: PartMaps, pieces: Pieces, heads: list[Head], max_gap_um: float) -> Graph:
    looks = describe_nodes(maps, pieces, heads)
    joins = _candidates(pieces, heads, max_gap_um)
    joins = joins[_likeliest(joins, pieces, looks)]
    described = _describe_joins(maps, pieces, heads, joins)

    nodes = np.arange(len(pieces) + len(heads))
    place = np.concatenate([pieces.points[pieces.exit], [head.centre for head in heads]])
    heading = np.concatenate([pieces.exit_directions[0], np.ones(len(heads))])
    stops = Joins(nodes, nodes, place, heading, place, heading)
    joins = Joins(*map(np.concatenate, zip(stops.columns(), joins.columns(), strict=True)))
    features = np.zeros((len(joins.source), 1 + len(described)), np.float32)
    features[: len(nodes), 0], features[len(nodes) :, 1:] = 1, described.T
    order = np.argsort(joins.source, kind="stable")
    return Graph(pieces, heads, looks, joins[order], features.take(order, axis=0))


def _candidates(pieces: Pieces, heads: list[Head], max_gap_um: float) -> Joins:
    entries, exits = pieces.points[pieces.entry], pieces.points[pieces.exit]
    leaving = pieces.exit_directions[0]
    # A tail mostly goes straight on, so look around a point that lies ahead.
    lookouts = np.concatenate([exits + 2 * leaving, [head.centre for head in heads]])
    reach_um = max_gap_um + max(2, *(head.half_length_um for head in heads))
    near = KDTree(xy(entries)).query(xy(lookouts), _CONSIDERED, distance_upper_bound=reach_um)[1]
    source, target = (near < len(pieces)).nonzero()[0], near[near < len(pieces)]
    end = entries[target]
    firsts = source.searchsorted(np.arange(len(pieces), len(lookouts) + 1)).tolist()
    rims = np.concatenate(
        [head.rim(end[slice(*own)]) for head, own in zip(heads, pairwise(firsts), strict=True)]
    )
    of_pieces, of_heads = source[: firsts[0]], source[firsts[0] :]
    start = np.concatenate([exits[of_pieces], rims])
    heading = np.concatenate([leaving[of_pieces], unit(rims - lookouts[of_heads])])
    joins = Joins(source, target, start, heading, end, pieces.entry_directions[0, target])
    # Without a junction there is no jumping from the middle of a branch to that of another.
    free_exit = np.append(pieces.exit == pieces.branch_exit, np.ones(len(heads), bool))
    free_entry = pieces.entry == pieces.branch_entry
    plausible = free_exit[joins.source] | free_entry[target] | (joins.gap_um == 0)
    return joins[plausible & (joins.source // 2 != target // 2) & (joins.gap_um <= max_gap_um)]


def _likeliest(joins: Joins, pieces: Pieces, looks: Looks) -> np.ndarray:
    """Make a rough first choice, which spares the learned costs most of their work."""
    bend = (joins.turns() ** 2).sum(axis=0)
    mid_branch = (pieces.entry != pieces.branch_entry)[joins.target] & (joins.gap_um > 0)
    faint = -np.log(np.maximum(looks.ridge[joins.target], 0.01))
    cost = 0.3 * joins.gap_um + bend * (0.6 + 0.25 * joins.gap_um) + faint + 0.7 * mid_branch
    order, rank = ranked(joins.source, cost)
    return order[rank < np.where(joins.source < len(pieces), _JOINS_PER_PIECE, _JOINS_PER_HEAD)]


def ranked(group: np.ndarray, cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort by cost within groups, which are in order. Give the order, and the ranks from 0."""
    # Costs lie far within this range, and one key sorts several times as fast as two.
    return (group * 1e4 + cost).argsort(), np.arange(len(group)) - group.searchsorted(group)


def _describe_joins(maps: PartMaps, pieces: Pieces, heads: list[Head], joins: Joins) -> np.ndarray:
    """Give features x joins. None changes when the field is turned or mirrored."""
    from_head = joins.source >= len(pieces)
    head = np.where(from_head, joins.source - len(pieces), 0)
    axis, rear = np.array([(each.axis, rear_of(maps, each)) for each in heads])[head].T
    piece = np.where(from_head, 0, joins.source)
    leaving_far = np.where(from_head, joins.leaving, pieces.exit_directions[1, piece])
    arriving_far = pieces.entry_directions[1, joins.target]
    out_of, into = joins.turns()
    gap = joins.end - joins.start
    directions = np.array([joins.leaving, joins.arriving, leaving_far, arriving_far], np.complex64)
    # Multiplying by these turns each direction to +x.
    undo = directions.conj()
    along = gap.astype(np.complex64) * undo
    turns = np.angle(directions[[1, 3, 0, 3]] * undo[[0, 2, 2, 1]])
    signed = np.concatenate([[out_of, into], np.arcsinh(2 * along.imag), turns], dtype=np.float32)
    geometry = [
        joins.gap_um / 4,
        np.log(joins.gap_um + 0.3),
        joins.gap_um == 0,
        np.arcsinh(along[0].real),
        *np.where(turns[0] < 0, -signed, signed),
        *np.sqrt(abs(signed)),
        from_head * abs((axis * undo[0]).real),
        *(from_head * (rear * undo[[0, 3]]).real),
    ]
    return np.array([*geometry, *_evidence(maps, joins)], np.float32)


def rear_of(maps: PartMaps, head: Head) -> complex:
    """Point from acrosome towards nucleus. It is short where the two are hard to tell apart."""
    nucleus, acrosome = (maps.channels[part][head.box] for part in (Part.NUCLEUS, Part.ACROSOME))
    lean = cv2.moments((nucleus - acrosome) * head.mask / LEVELS)
    centre = head.centre / maps.um_per_px - complex(head.box[1].start, head.box[0].start)
    total = complex(lean["m10"], lean["m01"]) - lean["m00"] * centre
    return total * maps.um_per_px / int(np.count_nonzero(head.mask))


def _evidence(maps: PartMaps, joins: Joins) -> list[np.ndarray]:
    """Sum up what the maps show along each bridge."""
    points = joins.bridges(_BRIDGE_SAMPLES).T
    # A bridge of no length has the direction of the piece before it.
    nudge = 1e-3 * np.arange(_BRIDGE_SAMPLES)[:, None] * joins.leaving
    direction = tangents(points + nudge).astype(np.complex64)
    x, y, seen = direction.real.copy(), direction.imag.copy(), channels_at(maps, points)
    cosines = _ORIENTATIONS.real * x + _ORIENTATIONS.imag * y
    aligned = (seen[CENTRELINE] * np.square(np.square(cosines**2))).sum(axis=0)
    ridge, head = seen[CENTRELINE].sum(axis=0), seen[1 : Part.MIDPIECE].sum(axis=0)
    flow = seen[FLOW][0] * x + seen[FLOW][1] * y
    along = np.array([aligned, ridge, seen[0], head, seen[Part.MIDPIECE], flow])
    means = along.mean(axis=1)
    border_um = border_distance_um(maps, points.astype(np.complex64))
    return [
        *means[:5],
        *along[:3].min(axis=1),
        means[5],
        np.sqrt(abs(seen[TIP]).max(axis=0)),
        np.log1p((1 - means[2]) * joins.gap_um),
        np.exp(-np.maximum(border_um, 0)).mean(axis=0),
    ]
