"""Fitting the `normality` score to verdicts: a logistic regression with no negative weight."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from sperm_core.grade.score import Score
from sperm_core.measure.measurements import Measurements

_LEAST_OUTER_WEIGHT = 0.5
"""Beyond a term's last knot points always come off, however few such sperm a fit has seen."""


def fit_score(
    start: Score,
    sperm: Sequence[Measurements],
    is_normal: np.ndarray,
    labs: np.ndarray | None = None,
    importance: np.ndarray | None = None,
    stiffness: float = 2.0,
) -> Score:
    """Fit new weights for the terms of `start`, pulled towards its own by `stiffness`.

    Labs agree on the order of sperm but not on the cut-off, so each number in `labs`, from 0, gets
    its own. The result has that of lab 0, at even odds. `importance` weighs each verdict.
    """
    labs = np.zeros(len(sperm), int) if labs is None else labs
    counts = np.ones(len(sperm)) if importance is None else importance
    excess = np.hstack([term.excess(sperm) for term in start.terms])
    design = np.hstack([-excess, np.eye(labs.max() + 1)[labs]])
    before = np.concatenate([term.weights for term in start.terms])
    n_weights, n_labs = len(before), design.shape[1] - len(before)

    def loss_and_slope(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ unknowns
        moved = np.pad(unknowns[:n_weights] - before, (0, n_labs))
        loss = counts @ (np.logaddexp(0, log_odds) - is_normal * log_odds)
        slope = design.T @ (counts * (expit(log_odds) - is_normal))
        return loss + stiffness * moved @ moved, slope + 2 * stiffness * moved

    least = [
        _LEAST_OUTER_WEIGHT if knot == term.knots[-1] else 0
        for term in start.terms
        for knot in term.knots
    ]
    bounds = [(low, None) for low in [*least, *[None] * n_labs]]
    found = minimize(loss_and_slope, np.pad(before, (0, n_labs)), jac=True, bounds=bounds).x.round(
        4
    )
    weights = iter(found.tolist())
    terms = [
        term.model_copy(update={"weights": tuple(next(weights) for _ in term.knots)})
        for term in start.terms
    ]
    return Score(terms=tuple(terms), allowance=next(weights))
