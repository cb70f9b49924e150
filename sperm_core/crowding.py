"""Whether a field holds more sperm than can be untangled with confidence."""

from sperm_core.sperm import Shape

_MOST_SPERM = 15
_PER_UM2 = 3680
"""The area of a field of 1280 x 1024 px under a 100x objective."""


def is_crowded(n_sperm: int, shape: Shape, um_per_px: float) -> bool:
    area_um2 = shape[0] * shape[1] * um_per_px**2
    return n_sperm > _MOST_SPERM * max(area_um2 / _PER_UM2, 0.5)
