"""`normality`: how like the sperm that experts call normal a head and neck are.

Each term takes points off for one departure from the usual form, and none adds any. So the score
can say what counted against a sperm, and a form unlike any that it was fitted to scores low. No
term is a length or a shade, so neither the pixel size nor the lab's colours enter.
"""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from sperm_core.base.section import Section
from sperm_core.grade.quantities import QUANTITIES
from sperm_core.measure.measurements import Measurements

SCORE_FILE = Path(__file__).parent / "weights" / "normality.json"
MOST_SPREADS = 4
"""A term stops growing this far past a knot, so that no single outlier steers a fit."""


class Term(Section):
    defect: str
    """What the departure becomes if it is gross. A user's limit for that replaces the term."""
    quantity: str
    side: Literal[-1, 1]
    """1 if high values count against a sperm, -1 if low ones do."""
    knots: tuple[float, ...]
    """From each of these values on, points come off faster. They run away from the usual value."""
    spread: float = Field(gt=0)
    """How much the quantity varies among normal sperm."""
    weights: tuple[float, ...]
    """For each knot, the points that come off for each `spread` beyond it."""
    usual_excess: tuple[float, ...]
    """The mean `excess` of normal sperm, which stands in where the quantity was not measured."""

    def said_of(self, sperm: Measurements) -> str:
        side = "more" if self.side > 0 else "less"
        return f"{QUANTITIES[self.quantity].said_of(sperm)}, which is {side} than usual."

    def excess(self, sperm: Sequence[Measurements]) -> np.ndarray:
        """Measure how far each sperm lies beyond each knot, in spreads."""
        values = np.array([QUANTITIES[self.quantity].of(cell) for cell in sperm], float)
        beyond = self.side * (values[:, None] - self.knots) / self.spread
        return np.where(np.isnan(beyond), self.usual_excess, beyond.clip(0, MOST_SPREADS))


class Score(Section):
    terms: tuple[Term, ...]
    allowance: float
    """The points that a sperm may lose and still have a `normality` of 0.5, the cut-off."""

    def penalties(self, sperm: Sequence[Measurements], without: Collection[str] = ()) -> np.ndarray:
        """Give the points that each sperm loses to each term. `without` lists defects to skip."""
        lost = np.column_stack([term.excess(sperm) @ term.weights for term in self.terms])
        return lost * [term.defect not in without for term in self.terms]

    def normality(self, penalties: np.ndarray) -> np.ndarray:
        """Turn each row of `penalties` into a score from 0 to 1. Points are log odds."""
        return 1 / (1 + np.exp(penalties.sum(axis=-1) - self.allowance))


@cache
def shipped_score() -> Score:
    return Score.model_validate_json(SCORE_FILE.read_bytes())
