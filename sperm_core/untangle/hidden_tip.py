"""A tail that ends at another sperm's head may well go on beneath it."""

import numpy as np

from sperm_core.untangle.flagellum import Tube

_REACH_UM = 0.6
_TOO_SHORT_TO_BELIEVE_UM = 28.0
"""Midpiece included. Longer tails that end at a head mostly do end there."""


def hidden_tip_flags(
    tube: Tube | None, head_numbers: np.ndarray, number: int, um_per_px: float
) -> tuple[str, ...]:
    """`head_numbers` holds the number of the head at each pixel of the maps, or 0."""
    if tube is None:
        return ()
    tip, reach = tube.points[-1] / um_per_px, round(_REACH_UM / um_per_px)
    top, left = (max(0, round(at) - reach) for at in (tip.imag, tip.real))
    around = head_numbers[top : round(tip.imag) + reach + 1, left : round(tip.real) + reach + 1]
    if not ((around > 0) & (around != number)).any():
        return ()
    is_short = abs(np.diff(tube.points)).sum() < _TOO_SHORT_TO_BELIEVE_UM
    return ("uncertain_tail", "tail_tip_unseen") if is_short else ("uncertain_tail",)
