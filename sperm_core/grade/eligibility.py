"""Which sperm are graded. That depends on their place and their parts, never on their form."""

from collections.abc import Sequence

from sperm_core.base.flags import Flag
from sperm_core.base.sperm import Shape
from sperm_core.grade.results import Ungraded
from sperm_core.measure.measurements import Measurements

_FORMLESS: dict[str, tuple[set[str], set[str]]] = {
    "midpiece": ({Flag.NO_MIDPIECE, Flag.DEGENERATE_MIDPIECE}, set()),
    "tail": ({Flag.NO_TAIL, Flag.DEGENERATE_TAIL}, {Flag.TAIL_LEAVES_FIELD, Flag.TAIL_TIP_UNSEEN}),
}
"""For each part, the flags that say it has no form, and those that say it was out of sight."""
_MOST_FORMLESS_SHARE = 0.25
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


def parts_assessed(sperm: Measurements) -> set[str]:
    """List the parts of a graded sperm in which a defect would have shown."""
    seen = {
        # An outline can show a defect, but only the parts inside can show that there is none.
        "head": sperm.acrosome_fraction is not None,
        "midpiece": sperm.midpiece_width_um is not None,
        # Clumped and uncertain tails are judged too: abnormal sperm have more than their share.
        "tail": sperm.tail_visible_length_um is not None or Flag.TAIL_CLUMPED in sperm.flags,
        # The neck of a graded sperm is always in view.
        "cytoplasm": True,
    }
    return {part for part, is_seen in seen.items() if is_seen}


def formless_parts(slide: Sequence[Measurements]) -> list[set[str]]:
    """List for each sperm the parts that should be in view, but are missing or a mere stump.

    That is a defect, and to leave such sperm out would raise the normal forms. But where many
    sperm lack a part, whoever drew the masks left it out, and it stays not assessed.
    """
    graded = [reason_not_to_grade(sperm) is None for sperm in slide]
    formless: list[set[str]] = [set() for _ in slide]
    for part, (lacking, excused) in _FORMLESS.items():
        found = [
            parts
            for sperm, parts, is_graded in zip(slide, formless, graded, strict=True)
            if is_graded and lacking & {*sperm.flags} and not excused & {*sperm.flags}
        ]
        if len(found) <= _MOST_FORMLESS_SHARE * sum(graded):
            for parts in found:
                parts.add(part)
    return formless


def is_crowded(n_sperm: int, shape: Shape, um_per_px: float) -> bool:
    """Tell whether a field holds more sperm than can be untangled with confidence."""
    area_um2 = shape[0] * shape[1] * um_per_px**2
    return n_sperm > _MOST_SPERM * max(area_um2 / _PER_UM2, 0.5)
