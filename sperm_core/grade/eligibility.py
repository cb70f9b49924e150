"""Which sperm are graded. That depends on their place and their parts, never on their form."""

from sperm_core.grade.results import Ungraded
from sperm_core.measure.measurements import Flag, Measurements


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
