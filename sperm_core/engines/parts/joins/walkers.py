"""What a tail remembers as it is followed: how long it is, where it came from, how wide it was."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sperm_core.engines.parts.joins.graph import Graph

_MEMORY_UM = np.array([[2.0], [6.0]])
_AGES_UM = np.array([0, 4, 10, 20, 30, 38, 44, 50, 58])


@dataclass(frozen=True, eq=False)
class Walkers:
    """Unfinished tails, one to a column. Trailing means have a row for each `_MEMORY_UM`."""

    node: np.ndarray
    length_um: np.ndarray
    trailing_place: np.ndarray
    trailing_width_um: np.ndarray
    trailing_ridge: np.ndarray

    @classmethod
    def at_heads(cls, graph: Graph) -> Walkers:
        centres = np.array([[head.centre for head in graph.heads]] * len(_MEMORY_UM))
        nodes = len(graph.pieces) + np.arange(len(graph.heads))
        usual = np.full(centres.shape, 0.6)
        return cls(nodes, np.zeros(len(nodes)), centres, usual, usual)

    def __getitem__(self, which: np.ndarray) -> Walkers:
        return Walkers(*(rows[..., which] for rows in vars(self).values()))

    def advanced(self, graph: Graph, joins: np.ndarray) -> Walkers:
        """After each has taken its join, and the piece beyond it."""
        taken, pieces = graph.joins[joins], graph.pieces
        piece = taken.target
        length_um = pieces.length_um[piece]
        place = _trail(self.trailing_place, taken.start, taken.end, taken.gap_um)
        place = _trail(place, taken.end, pieces.points[pieces.exit[piece]], length_um)
        width, ridge = graph.looks.width_um[piece], graph.looks.ridge[piece]
        kept = np.exp(-length_um / _MEMORY_UM)
        return Walkers(
            piece,
            self.length_um + taken.gap_um + length_um,
            place,
            width + (self.trailing_width_um - width) * kept,
            ridge + (self.trailing_ridge - ridge) * kept,
        )

    def features(self, graph: Graph, owner: np.ndarray, joins: np.ndarray) -> np.ndarray:
        """Give a row for each of `Graph.options`: how well the join suits its owner's past."""
        # Soft bins, since the chance of ending is far from linear in the length.
        bins = np.arange(len(_AGES_UM))
        age = np.maximum(1 - abs(np.interp(self.length_um, _AGES_UM, bins) - bins[:, None]), 0)
        past = np.concatenate([age, self.trailing_width_um, self.trailing_ridge], dtype=np.float32)
        past = past.take(owner, axis=1)
        age, looks = past[: len(bins)], past[len(bins) :]
        course = graph.joins.start[joins] - self.trailing_place.take(owner, axis=1)
        near, far = heading = np.arctan2(course.imag, course.real, dtype=np.float32)
        curl = _turn(far, near)
        ahead = graph.outlook.take(joins, axis=1)
        signed = _turn(heading, ahead[:2, None]).reshape(4, -1)
        change = 4 * (ahead[2:4].repeat(len(_MEMORY_UM), axis=0) - looks)
        fit = np.concatenate([signed * np.sign(curl), np.sqrt(abs(signed)), change, abs(change)])
        return np.concatenate([fit * ahead[4], age, abs(curl)[None], looks]).T


def _turn(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Give the angle from one heading to another, between -π and π."""
    turn = after - before
    return turn - 2 * np.pi * np.rint(turn / (2 * np.pi))


def _trail(mean: np.ndarray, start: np.ndarray, end: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Update an exponential trailing mean, over a stretch where the value changes linearly."""
    decay = np.maximum(length, 1e-6) / _MEMORY_UM
    return end + (mean - start) * np.exp(-decay) + (end - start) * (np.expm1(-decay) / decay)
