"""What a tail remembers as it is followed: how long it is, where it came from, how wide it was."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sperm_core.engines.parts.joins.graph import Graph
from sperm_core.geometry.curves import unit

_MEMORY_UM = np.array([2.0, 6.0])
_AGES_UM = np.array([0, 4, 10, 20, 30, 38, 44, 50, 58])


@dataclass(frozen=True, eq=False)
class Walkers:
    """Unfinished tails, one to a row. Trailing means have a column for each `_MEMORY_UM`."""

    node: np.ndarray
    length_um: np.ndarray
    trailing_place: np.ndarray
    trailing_width_um: np.ndarray
    trailing_ridge: np.ndarray

    @classmethod
    def at_heads(cls, graph: Graph) -> Walkers:
        centres = np.array([[head.centre] * len(_MEMORY_UM) for head in graph.heads])
        nodes = len(graph.pieces) + np.arange(len(centres))
        usual = np.full(centres.shape, 0.6)
        return cls(nodes, np.zeros(len(nodes)), centres, usual, usual)

    def __getitem__(self, which: np.ndarray) -> Walkers:
        return Walkers(*(column[which] for column in vars(self).values()))

    def advanced(self, graph: Graph, joins: np.ndarray) -> Walkers:
        """After each has taken its join, and the piece beyond it."""
        taken, pieces = graph.joins[joins], graph.pieces
        piece = taken.target
        length_um = pieces.length_um[piece]
        place = _trail(self.trailing_place, taken.start, taken.end, taken.gap_um)
        place = _trail(place, taken.end, pieces.points[pieces.exit[piece]], length_um)
        width, ridge = graph.looks.width_um[piece], graph.looks.ridge[piece]
        return Walkers(
            piece,
            self.length_um + taken.gap_um + length_um,
            place,
            _trail(self.trailing_width_um, width, width, length_um),
            _trail(self.trailing_ridge, ridge, ridge, length_um),
        )

    def features(self, graph: Graph, joins: np.ndarray) -> np.ndarray:
        """How well each one's join suits its past."""
        option, pieces = graph.joins[joins], graph.pieces
        goes_on = option.source != option.target
        piece = np.where(goes_on, option.target, 0)
        course = unit(option.start[:, None] - self.trailing_place).T
        onward = pieces.entry_directions[1, piece]
        beyond = option.end + 2 * onward - option.start
        curl = np.angle(course[0] / course[1])
        signed = np.vstack([np.angle(onward / course), np.angle(beyond / course)])
        change = np.vstack(
            [
                graph.looks.width_um[piece] - self.trailing_width_um.T,
                graph.looks.ridge[piece] - self.trailing_ridge.T,
            ]
        )
        fit = np.vstack([signed * np.sign(curl), np.sqrt(abs(signed)), 4 * change, 4 * abs(change)])
        # Soft bins, since the chance of ending is far from linear in the length.
        bins = np.arange(len(_AGES_UM))
        age = np.maximum(1 - abs(np.interp(self.length_um, _AGES_UM, bins) - bins[:, None]), 0)
        past = [age, abs(curl), self.trailing_width_um.T, self.trailing_ridge.T]
        return np.vstack([fit * goes_on, *past], dtype=np.float32).T


def _trail(mean: np.ndarray, start: np.ndarray, end: np.ndarray, length: np.ndarray) -> np.ndarray:
    """An exponential trailing mean, after a stretch along which the value changes linearly."""
    decay = np.maximum(length, 1e-6)[:, None] / _MEMORY_UM
    start, end = start[:, None], end[:, None]
    return end + (mean - start) * np.exp(-decay) + (end - start) * np.expm1(-decay) / decay
