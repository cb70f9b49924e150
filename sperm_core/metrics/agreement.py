"""How well two readers agree on normal or not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_N_DRAWS = 4000


@dataclass(frozen=True)
class Agreement:
    n: int
    n_differ: int
    kappa: float | None
    """Cohen (1960). None if both gave every sperm the same verdict, which chance would too."""
    kappa_low: float | None
    kappa_high: float | None
    percent_normal_a: float
    percent_normal_b: float
    bias: float
    """The first's normal forms less the second's, in percentage points."""
    bias_low: float
    bias_high: float


def agreement(a: Sequence[bool] | np.ndarray, b: Sequence[bool] | np.ndarray) -> Agreement:
    """Compare two verdicts of each of some sperm, where True is normal.

    The 95% intervals come from the four counts' posterior under Jeffreys' prior. Unlike the usual
    ± 2 standard errors, they hold when only a few sperm are normal.
    """
    counts = np.bincount(2 * np.asarray(a, int) + np.asarray(b, int), minlength=4)
    shares = counts / counts.sum()
    draws = np.random.default_rng(0).dirichlet(counts + 0.5, _N_DRAWS).T
    is_defined = max(shares[0], shares[3]) < 1
    kappa: tuple[float | None, float | None, float | None] = None, None, None
    if is_defined:
        kappa = _with_interval(_kappa(shares), _kappa(draws))
    bias = _with_interval(_bias(shares), _bias(draws))
    percent_a, percent_b = 100 * (shares[[2, 1]] + shares[3])
    n_differ = int(counts[1] + counts[2])
    return Agreement(len(a), n_differ, *kappa, float(percent_a), float(percent_b), *bias)


def _kappa(shares: np.ndarray) -> np.ndarray:
    neither, only_b, only_a, both = shares
    a, b = only_a + both, only_b + both
    by_chance = a * b + (1 - a) * (1 - b)
    return (neither + both - by_chance) / (1 - by_chance)


def _bias(shares: np.ndarray) -> np.ndarray:
    return 100 * (shares[2] - shares[1])


def _with_interval(value: np.ndarray, draws: np.ndarray) -> tuple[float, float, float]:
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(value), float(min(low, value)), float(max(high, value))
