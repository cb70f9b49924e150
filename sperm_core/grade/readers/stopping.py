"""When a person who checks sperm from the most normal down may stop.

Her standard is not the engine's, and slides differ. So her verdicts on this slide say how likely a
normal sperm is at each `normality`, and from that follows how many are still to come.
"""

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

MIN_SEEN = 20
_MOST_MISSED_SHARE = 0.02
_MOST_MISSED = 0.12
"""Of a slide on which she has found none yet."""

# The log odds that she calls a sperm normal are shift + slope × those of its `normality`.
_SHIFTS, _SLOPES = (
    grid.ravel() for grid in np.meshgrid(np.arange(-9, 6, 0.5), [0.5, 0.7, 1.0, 1.4])
)
_LOG_PRIOR = -0.5 * ((_SHIFTS + 1.5) / 3) ** 2 - 0.5 * (np.log(_SLOPES) / 0.25) ** 2


class StoppingRule:
    """For one slide. All that does not depend on the verdicts is worked out once."""

    def __init__(self, normality: np.ndarray) -> None:
        log_odds = logit(np.clip(normality, 1e-6, 1 - 1e-6))
        hers = _SHIFTS[:, None] + _SLOPES[:, None] * log_odds
        self._chance, self._log_yes, self._log_no = expit(hers), log_expit(hers), log_expit(-hers)

    def n_still_to_come(self, is_seen: np.ndarray, is_normal: np.ndarray) -> float:
        """Estimate how many of the sperm that she has not seen she would call normal."""
        fit = self._log_yes @ (is_seen & is_normal) + self._log_no @ (is_seen & ~is_normal)
        return float(softmax(_LOG_PRIOR + fit) @ self._chance @ ~is_seen)

    def may_stop(self, is_seen: np.ndarray, is_normal: np.ndarray) -> bool:
        """Tell whether the rest are unlikely to hold more than a small share of the normal ones."""
        if is_seen.all():
            return True
        allowed = max(_MOST_MISSED, _MOST_MISSED_SHARE * np.count_nonzero(is_seen & is_normal))
        return bool(
            is_seen.sum() >= MIN_SEEN and self.n_still_to_come(is_seen, is_normal) <= allowed
        )
