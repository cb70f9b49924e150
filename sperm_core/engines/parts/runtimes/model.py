"""The two networks, ready to run, as each runtime hands them over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

STRIDE = 16
"""The sides of the field network's input are multiples of this."""

Network = Callable[[np.ndarray], Sequence[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Model:
    """Several threads may call its networks at once."""

    field: Network
    """From height x width x 3 of optical density: the flat indices of the pixels that may be
    stained, and their maps as pixels x `N_CHANNELS`."""
    heads: Network
    """From crops x 1 x height x width: the logits of each pixel's part, and of being a sperm."""
    um_per_px: float
    precision: str
    """The type of number that the field network computes in."""
