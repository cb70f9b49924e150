"""The two networks, ready to run, as each runtime hands them over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

STRIDE = 16
"""The sides of the field network's input are multiples of this."""
HEADS_PER_FIELD = 8
"""The head network takes up to this many crops for each field of a batch."""

Network = Callable[[np.ndarray], Sequence[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Model:
    field: Network
    """From fields x height x width x 3 of optical density: what `FieldMapper` gives."""
    heads: Network
    """From crops x 1 x height x width: what `HeadMapper` gives."""
    um_per_px: float
    precision: str
    """The type of number that the field network computes in."""
    batch: int = 1
    """How many fields of the usual size it takes at once."""
