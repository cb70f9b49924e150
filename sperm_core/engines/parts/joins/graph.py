"""The joins that a tail could make from one node to the next."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.joins.nodes import Looks, Pieces, describe_nodes
from sperm_core.engines.parts.maps import (
    CENTRELINE,
    FLOW,
    N_ORIENTATIONS,
    TIP,
    PartMaps,
    channels_at,
)
from sperm_core.geometry.curves import bridges, unit, xy
from sperm_core.geometry.sampling import border_distance_um
from sperm_core.untangle.heads import Head

_CONSIDERED = 48
_JOINS_PER_PIECE = 7
_JOINS_PER_HEAD = 10
_BRIDGE_SAMPLES = 8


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
        return Joins(*(column[which] for column in vars(self).values()))

    @property
    def gap_um(self) -> np.ndarray:
        return abs(self.end - self.start)

    def turns(self) -> np.ndarray:
        """2 x joins: the angles into the straight line across the gap, and out of it."""
        # The direction of a very short gap is noise, so it leans to that of the two pieces.
        across = unit(self.end - self.start + 0.15 * (self.leaving + self.arriving))
        return np.angle([across / self.leaving, self.arriving / across])

    def bridges(self, n_points: int) -> np.ndarray:
        return bridges(self.start, self.leaving, self.end, self.arriving, n_points)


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
        first = self._first_joins[nodes]
        count = self._first_joins[nodes + 1] - first
        owner = np.arange(len(nodes)).repeat(count)
        return owner, np.arange(len(owner)) + (first - count.cumsum() + count)[owner]

    @cached_property
    def _first_joins(self) -> np.ndarray:
        return np.append(0, np.bincount(self.joins.source).cumsum())

    @cached_property
    def outlook(self) -> np.ndarray:
        """Five rows on what lies beyond each join.

        They are the next piece's heading, the bearing of a point 2 µm along it, its width, its
        ridge, and whether there is a next piece at all.
        """
        goes_on = self.joins.source != self.joins.target
        piece = np.where(goes_on, self.joins.target, 0)
        onward = self.pieces.entry_directions[1, piece]
        angles = np.angle([onward, self.joins.end + 2 * onward - self.joins.start])
        rows = [*angles, self.looks.width_um[piece], self.looks.ridge[piece], goes_on]
        return np.array(rows, np.float32)


def build_graph(maps: PartMaps, pieces: Pieces, heads: list[Head], max_gap_um: float) -> Graph:
    looks = describe_nodes(maps, pieces, heads)
    joins = _candidates(pieces, heads, max_gap_um)
    joins = joins[_likeliest(joins, pieces, looks)]
    features = _describe_joins(maps, pieces, heads, joins)

    nodes = np.arange(len(pieces) + len(heads))
    place = np.concatenate([pieces.points[pieces.exit], [head.centre for head in heads]])
    heading = np.concatenate([pieces.exit_directions[0], np.ones(len(heads))])
    stops = Joins(nodes, nodes, place, heading, place, heading)
    both = zip(vars(stops).values(), vars(joins).values(), strict=True)
    joins = Joins(*map(np.concatenate, both))
    features = np.pad(features, ((len(nodes), 0), (1, 0)))
    features[nodes, 0] = 1
    order = np.argsort(joins.source, kind="stable")
    return Graph(pieces, heads, looks, joins[order], features[order])


def _candidates(pieces: Pieces, heads: list[Head], max_gap_um: float) -> Joins:
    entries, exits = pieces.points[pieces.entry], pieces.points[pieces.exit]
    leaving = pieces.exit_directions[0]
    # A tail mostly goes straight on, so look around a point that lies ahead.
    lookouts = np.concatenate([exits + 2 * leaving, [head.centre for head in heads]])
    n_near = min(_CONSIDERED, len(pieces))
    target = KDTree(xy(entries)).query(xy(lookouts), k=n_near)[1]
    start = np.repeat(exits[:, None], n_near, axis=1)
    heading = np.repeat(leaving[:, None], n_near, axis=1)
    rims = np.array(
        [h.rim(entries[near]) for h, near in zip(heads, target[len(pieces) :], strict=True)]
    )
    outwards = unit(rims - lookouts[len(pieces) :, None])
    target = target.ravel()
    joins = Joins(
        np.repeat(np.arange(len(lookouts)), n_near),
        target,
        np.vstack([start, rims]).ravel(),
        np.vstack([heading, outwards]).ravel(),
        entries[target],
        pieces.entry_directions[0, target],
    )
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
    order = np.lexsort((cost, joins.source))
    source = joins.source[order]
    rank = np.arange(len(order)) - np.searchsorted(source, source)
    return order[rank < np.where(source < len(pieces), _JOINS_PER_PIECE, _JOINS_PER_HEAD)]


def _describe_joins(maps: PartMaps, pieces: Pieces, heads: list[Head], joins: Joins) -> np.ndarray:
    """Nothing here changes when the field is turned or mirrored."""
    from_head = joins.source >= len(pieces)
    head = np.where(from_head, joins.source - len(pieces), 0)
    axis, rear = np.array([(each_head.axis, rear_of(maps, each_head)) for each_head in heads])[
        head
    ].T
    piece = np.where(from_head, 0, joins.source)
    leaving_far = np.where(from_head, joins.leaving, pieces.exit_directions[1, piece])
    arriving_far = pieces.entry_directions[1, joins.target]
    out_of, into = joins.turns()
    gap = joins.end - joins.start
    sideways = np.arcsinh(
        2 * (gap / [joins.leaving, joins.arriving, leaving_far, arriving_far]).imag
    )
    turns = np.angle([joins.arriving / joins.leaving, arriving_far / leaving_far])
    curls = np.angle([joins.leaving / leaving_far, arriving_far / joins.arriving])
    signed = np.vstack([out_of, into, sideways, turns, curls])
    geometry = [
        joins.gap_um / 4,
        np.log(joins.gap_um + 0.3),
        joins.gap_um == 0,
        np.arcsinh((gap / joins.leaving).real),
        signed * np.where(turns[0] < 0, -1, 1),
        np.sqrt(abs(signed)),
        from_head * abs((joins.leaving / axis).real),
        from_head * (rear / joins.leaving).real,
        from_head * (rear / arriving_far).real,
    ]
    return np.vstack([*geometry, *_evidence(maps, joins)]).T.astype(np.float32)


def rear_of(maps: PartMaps, head: Head) -> complex:
    """Point from acrosome towards nucleus. It is short where the two are hard to tell apart."""
    lean = (
        maps.channels[Part.NUCLEUS][head.box] / 100 - maps.channels[Part.ACROSOME][head.box] / 100
    )
    offsets = np.argwhere(head.mask) @ [1j, 1] * maps.um_per_px
    return complex(np.mean(lean[head.mask] * (offsets - offsets.mean())))


def _evidence(maps: PartMaps, joins: Joins) -> list[np.ndarray]:
    """Sum up what the maps show along each bridge."""
    points = joins.bridges(_BRIDGE_SAMPLES)
    direction = unit(np.gradient(points, axis=1) + 1e-3 * joins.leaving[:, None])
    seen = channels_at(maps, points)
    angles = np.arange(N_ORIENTATIONS, dtype=np.float32)[:, None, None] * np.pi / N_ORIENTATIONS
    cosines = np.cos(np.angle(direction).astype(np.float32) - angles)
    aligned = (seen[CENTRELINE] * np.square(np.square(cosines**2))).sum(axis=0)
    head = seen[1 : Part.MIDPIECE].sum(axis=0)
    flow = seen[FLOW][0] * direction.real + seen[FLOW][1] * direction.imag
    along = np.array([aligned, seen[CENTRELINE].sum(axis=0), seen[0], head, seen[Part.MIDPIECE]])
    return [
        along.mean(axis=2),
        along[:3].min(axis=2),
        flow.mean(axis=1),
        np.sqrt(abs(seen[TIP]).max(axis=1)),
        np.log1p((1 - seen[0]).mean(axis=1) * joins.gap_um),
        np.exp(-np.maximum(border_distance_um(maps, points), 0)).mean(axis=1),
    ]
