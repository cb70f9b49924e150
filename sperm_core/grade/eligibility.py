"""Which sperm are graded. That depends on their place and their parts, never on their form."""

from sperm_core.base.flags import Flag
from sperm_core.base.sperm import Shape
from sperm_core.grade.results import Ungraded
from sperm_core.measure.measurements import Measurements

_MOST_SPERM = 15
_PER_UM2 = 3680
"""The area of a field of 1280 x 1024 px under a 100x objective."""


def reason_not_to_grade(sperm: Measurements) -> Ungraded | None:
    if Flag.HEAD_AT_BORDER in sperm.flags:
        return Ungraded.HEAD_OUT_OF_VIEW
    if sperm.head_area_um2 is None:
        return Ungraded.NO_HEAD
    if Flag.MIDPIECE_AT_BORDER in sperm.flags:
        return Ungraded.MIDPIECE_OUT_OF_VIEW
    if Flag.NO_MIDPIECE in sperm.flags and Flag.NO_TAIL in sperm.flags:
        may_lie_outside = Flag.HEAD_NEAR_BORDER in sperm.flags
        return Ungraded.MIDPIECE_OUT_OF_VIEW if may_lie_outside else Ungraded.FREE_HEAD
    return None


def is_crowded(n_sperm: int, shape: Shape, um_per_px: float) -> bool:
    """Tell whether a field holds more sperm than can be untangled with confidence."""
    area_um2 = shape[0] * shape[1] * um_per_px**2
    return n_sperm > _MOST_SPERM * max(area_um2 / _PER_UM2, 0.5)
