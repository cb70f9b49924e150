"""Which sperm are graded. That depends on their place and their parts, never on their form."""

from collections.abc import Sequence
from typing import NamedTuple

from sperm_core.base.flags import Flag
from sperm_core.base.sperm import Shape
from sperm_core.grade.results import Ungraded
from sperm_core.measure.measurements import Measurements

_STUMP_UM = 5.0
_COMMON_STUMPS = 0.1
_MOST_OMITTED = 0.25
_MOST_SPERM = 15
_PER_UM2 = 3680
"""The area of a field of 1280 x 1024 px under a 100x objective."""


class Origin(NamedTuple):
    """Where a sperm's mask is from."""

    field: int = 0
    is_labelled: bool = False
    """A person drew or edited it."""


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


def parts_assessed(sperm: Measurements) -> set[str]:
    """List the parts of a graded sperm in which a defect would have shown."""
    is_tail_seen = sperm.tail_visible_length_um is not None or Flag.TAIL_CLUMPED in sperm.flags
    seen = {
        # An outline can show a defect, but only the parts inside can show that there is none.
        "head": sperm.acrosome_fraction is not None,
        "midpiece": sperm.midpiece_width_um is not None,
        # Clumped and uncertain tails are judged too: abnormal sperm have more than their share.
        "tail": is_tail_seen and not _ends_in_stump(sperm),
        # The neck of a graded sperm is always in view.
        "cytoplasm": True,
    }
    return {part for part, is_seen in seen.items() if is_seen}


def formless_parts(slide: Sequence[Measurements], origins: Sequence[Origin]) -> list[set[str]]:
    """List for each sperm the parts that should be in view, but are missing or a mere stump.

    That is a defect, and to leave such sperm out would raise the normal forms. But a person may
    have drawn no such part in whole fields. If those hold many sperm, it stays not assessed there.
    """
    graded = [number for number, sperm in enumerate(slide) if reason_not_to_grade(sperm) is None]
    lacking = {
        "midpiece": {n for n in graded if slide[n].midpiece_width_um is None},
        "tail": {n for n in graded if _ends_in_stump(slide[n])},
    }
    for found in lacking.values():
        drawn_in = {origins[n].field for n in graded if n not in found}
        omitted = {n for n in found if origins[n].is_labelled and origins[n].field not in drawn_in}
        if len(omitted) > _MOST_OMITTED * len(graded):
            found -= omitted
    # A stump may only be hidden. But where clear stumps are common, it is more likely one of them.
    hidden = {n for n in lacking["tail"] if Flag.TAIL_TIP_UNSEEN in slide[n].flags}
    if len(lacking["tail"] - hidden) <= max(len(hidden), _COMMON_STUMPS * len(graded)):
        lacking["tail"] -= hidden
    return [{part for part, found in lacking.items() if n in found} for n in range(len(slide))]


def _ends_in_stump(sperm: Measurements) -> bool:
    is_more = not {Flag.TAIL_LEAVES_FIELD, Flag.TAIL_CLUMPED}.isdisjoint(sperm.flags)
    return not is_more and (sperm.tail_visible_length_um or 0) < _STUMP_UM


def is_crowded(n_sperm: int, shape: Shape, um_per_px: float) -> bool:
    """Tell whether a field holds more sperm than can be untangled with confidence."""
    area_um2 = shape[0] * shape[1] * um_per_px**2
    return n_sperm > _MOST_SPERM * max(area_um2 / _PER_UM2, 0.5)
