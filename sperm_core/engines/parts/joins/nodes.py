"""The nodes of the graph: each piece of a branch, once in each direction, and each head."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.joins.branches import STEP_UM
from sperm_core.engines.parts.maps import (
    CENTRELINE,
    FLAGELLUM_PARTS,
    FLOW,
    TIP,
    PartMaps,
    channels_at,
)
from sperm_core.geometry.curves import unit, xy
from sperm_core.geometry.sampling import border_distance_um
from sperm_core.untangle.heads import Head

_PIECE_UM = 4.0
"""Branches are cut this short, so that a tail can end on one or merge into it part of the way."""
_NEAR, _FAR = round(1.0 / STEP_UM), round(3.0 / STEP_UM)
_ACROSS_UM = np.linspace(-0.6, 0.6, 9)


@dataclass(frozen=True, eq=False)
class Pieces:
    """Directed pieces. Piece 2i + 1 is piece 2i backwards."""

    points: np.ndarray
    """Of all branches, one after another. The next four arrays are indices into it."""
    entry: np.ndarray
    exit: np.ndarray
    branch_entry: np.ndarray
    branch_exit: np.ndarray

    def __len__(self) -> int:
        return len(self.entry)

    @cached_property
    def sign(self) -> np.ndarray:
        return np.sign(self.exit - self.entry)

    @cached_property
    def length_um(self) -> np.ndarray:
        return abs(self.exit - self.entry) * STEP_UM

    def curve(self, piece: int) -> np.ndarray:
        first, last = sorted((self.entry[piece], self.exit[piece]))
        return self.points[first : last + 1][:: -1 if piece % 2 else 1]

    def branches(self) -> list[np.ndarray]:
        return np.split(self.points, np.unique(self.branch_entry[::2])[1:])

    def ahead(self, index: np.ndarray, steps: int) -> np.ndarray:
        """Find the index so many points further along each piece's branch, or that of its end."""
        limits = np.sort([self.branch_entry, self.branch_exit], axis=0)
        return np.clip(index + self.sign * steps, *limits)

    @cached_property
    def entry_directions(self) -> np.ndarray:
        """2 x pieces: over a short and a long stretch."""
        onward = [self.points[self.ahead(self.entry, steps)] for steps in (_NEAR, _FAR)]
        return unit(np.array(onward) - self.points[self.entry])

    @cached_property
    def exit_directions(self) -> np.ndarray:
        return -self.entry_directions[:, np.arange(len(self)) ^ 1]


def cut_pieces(branches: list[np.ndarray]) -> Pieces:
    rows, first = [], 0
    for branch in branches:
        last = first + len(branch) - 1
        n_pieces = int(np.ceil((last - first) * STEP_UM / _PIECE_UM))
        for start, stop in pairwise(np.linspace(first, last, n_pieces + 1).round()):
            rows += [(start, stop, first, last), (stop, start, last, first)]
        first = last + 1
    return Pieces(np.concatenate(branches), *np.array(rows, int).T)


@dataclass(frozen=True, eq=False)
class Looks:
    """What the maps show along each piece."""

    ridge: np.ndarray
    width_um: np.ndarray
    features: np.ndarray
    """A row for each piece, then one for each head."""


def describe_nodes(maps: PartMaps, pieces: Pieces, heads: list[Head]) -> Looks:
    profile = _profile(maps, pieces)
    totals = np.cumsum(np.pad(profile, ((0, 0), (1, 0))), axis=1)

    def mean(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        low, high = np.minimum(start, stop), np.maximum(start, stop) + 1
        means = (totals[:, high] - totals[:, low]) / (high - low)
        means[-1] *= pieces.sign
        return means

    whole = mean(pieces.entry, pieces.exit)
    ends = pieces.points[[pieces.entry, pieces.exit]]
    leaving = pieces.exit_directions[0]
    head_distance = KDTree(xy(np.array([head.centre for head in heads]))).query(xy(ends))[0]
    of_pieces = np.vstack(
        [
            whole,
            mean(pieces.entry, pieces.ahead(pieces.entry, _NEAR)),
            mean(pieces.exit, pieces.ahead(pieces.exit, -_NEAR)),
            mean(pieces.branch_entry, pieces.exit),
            mean(pieces.entry, pieces.branch_exit),
            np.log(pieces.length_um),
            np.log1p(abs(pieces.entry - pieces.branch_entry) * STEP_UM),
            np.log1p(abs(pieces.exit - pieces.branch_exit) * STEP_UM),
            abs(np.angle(leaving / pieces.entry_directions[0])),
            np.exp(-border_distance_um(maps, ends)),
            np.exp(-np.maximum(border_distance_um(maps, ends[1] + 2 * leaving), -1) / 2),
            np.exp(-head_distance / 4),
        ]
    ).T
    of_heads = np.array(
        [[1, head.half_length_um / 2.3, head.half_width_um / 1.4] for head in heads]
    )
    features = np.block(
        [
            [of_pieces, np.zeros((len(pieces), of_heads.shape[1]))],
            [np.zeros((len(heads), of_pieces.shape[1])), of_heads],
        ]
    )
    return Looks(whole[0], whole[1], features.astype(np.float32))


def _profile(maps: PartMaps, pieces: Pieces) -> np.ndarray:
    """Six rows with a value for each point. The first two are ridge and width, the last flow."""
    index = np.arange(len(pieces.points))
    first, last = np.unique(pieces.branch_entry[::2]), np.unique(pieces.branch_exit[::2])
    branch = np.searchsorted(last, index)
    before, after = np.maximum(index - 2, first[branch]), np.minimum(index + 2, last[branch])
    tangent = unit(pieces.points[after] - pieces.points[before])
    across = pieces.points + 1j * tangent * _ACROSS_UM[:, None]
    flagellum = channels_at(maps, across, FLAGELLUM_PARTS).sum(axis=0)
    centre = channels_at(maps, pieces.points)
    flow_x, flow_y = centre[FLOW]
    return np.array(
        [
            centre[CENTRELINE].sum(axis=0),
            flagellum.sum(axis=0) * (_ACROSS_UM[1] - _ACROSS_UM[0]),
            centre[FLAGELLUM_PARTS].sum(axis=0),
            centre[Part.MIDPIECE],
            np.sqrt(abs(centre[TIP])),
            flow_x * tangent.real + flow_y * tangent.imag,
        ],
        float,
    )
