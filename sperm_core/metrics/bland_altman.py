"""How two methods agree on the same specimens. Bland and Altman (1986)."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Agreement:
    """Of the second method less the first. One pair gives a bias, and two give the rest."""

    n: int
    bias: float | None = None
    bias_low: float | None = None
    bias_high: float | None = None
    """The ends of the bias's 95% interval."""
    lower_limit: float | None = None
    upper_limit: float | None = None
    """The limits of agreement, between which 95% of differences lie."""


def bland_altman(pairs: Sequence[tuple[float, float]]) -> Agreement:
    from scipy.special import stdtrit

    differences = [second - first for first, second in pairs]
    n = len(differences)
    if n < 2:
        return Agreement(n, *differences)
    bias, spread = fmean(differences), stdev(differences)
    error = float(stdtrit(n - 1, 0.975)) * spread / n**0.5
    return Agreement(
        n, bias, bias - error, bias + error, bias - 1.96 * spread, bias + 1.96 * spread
    )
