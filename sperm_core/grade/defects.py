"""The named defects of each part, after the WHO manual (5th and 6th editions), and their rules."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.grade.quantities import QUANTITIES
from sperm_core.grade.score import Score
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements

DEFECTS = {
    "head": (
        "large_head",
        "small_head",
        "tapered_head",
        "pyriform_head",
        "round_head",
        "amorphous_head",
        "vacuolated_head",
        "small_acrosome",
        "large_acrosome",
        "double_head",
    ),
    "midpiece": (
        "asymmetric_insertion",
        "thick_midpiece",
        "thin_midpiece",
        "bent_midpiece",
        "irregular_midpiece",
    ),
    "tail": (
        "short_tail",
        "multiple_tails",
        "broken_tail",
        "bent_tail",
        "hairpin_tail",
        "coiled_tail",
        "uneven_tail",
    ),
    "cytoplasm": ("excess_cytoplasm",),
}
PERSONS_DEFECTS = {part: f"{part}_defect" for part in DEFECTS}
"""For a person who says which part is abnormal, but not how."""
UNSPECIFIED_DEFECT = "unspecified_defect"
"""For one who says only that a sperm is abnormal."""
OF_PART = {part: (*names, PERSONS_DEFECTS[part]) for part, names in DEFECTS.items()}

Finding = tuple[str, str]
"""A defect, and a sentence that says why."""


class Rule(NamedTuple):
    defect: str
    quantity: str
    setting: str
    """A value over a `max` setting, or under a `min` one, is the defect."""

    def excess(self, sperm: Measurements, settings: GradeSettings) -> tuple[float, float] | None:
        """Give the sperm's value and the limit, if it breaks this rule."""
        value, limit = QUANTITIES[self.quantity].of(sperm), settings.limit(self.setting)
        if value is not None and (value > limit if "_max_" in self.setting else value < limit):
            return value, limit
        return None


RULES = (
    Rule("large_head", "head_area_um2", "head_max_area_um2"),
    Rule("small_head", "head_area_um2", "head_min_area_um2"),
    Rule("tapered_head", "head_ellipticity", "head_max_ellipticity"),
    Rule("round_head", "head_ellipticity", "head_min_ellipticity"),
    Rule("vacuolated_head", "vacuole_count", "vacuole_max_count"),
    Rule("vacuolated_head", "vacuole_fraction", "vacuole_max_fraction"),
    Rule("vacuolated_head", "nucleus_vacuole_count", "nucleus_vacuole_max_count"),
    Rule("vacuolated_head", "largest_vacuole_fraction", "vacuole_max_single_fraction"),
    Rule("small_acrosome", "acrosome_fraction", "acrosome_min_fraction"),
    Rule("large_acrosome", "acrosome_fraction", "acrosome_max_fraction"),
    Rule("asymmetric_insertion", "midpiece_offset_um", "midpiece_max_offset_um"),
    Rule("thick_midpiece", "midpiece_width_um", "midpiece_max_width_um"),
    Rule("thin_midpiece", "midpiece_width_um", "midpiece_min_width_um"),
    Rule("bent_midpiece", "head_midpiece_angle_deg", "neck_max_angle_deg"),
    Rule("bent_midpiece", "midpiece_max_angle_deg", "midpiece_max_angle_deg"),
    Rule("irregular_midpiece", "midpiece_length_um", "midpiece_min_length_um"),
    Rule("irregular_midpiece", "midpiece_length_um", "midpiece_max_length_um"),
    Rule("short_tail", "tail_length_um", "tail_min_length_um"),
    Rule("multiple_tails", "tail_branch_length_um", "tail_max_branch_um"),
    Rule("broken_tail", "tail_break_um", "tail_max_break_um"),
    Rule("bent_tail", "tail_max_angle_deg", "tail_max_angle_deg"),
    Rule("coiled_tail", "tail_winding_deg", "tail_max_winding_deg"),
    Rule("coiled_tail", "tail_loop_um", "tail_min_loop_um"),
    Rule("hairpin_tail", "tail_fold_gap_um", "tail_min_fold_gap_um"),
    Rule("uneven_tail", "tail_width_variation", "tail_max_width_variation"),
    Rule("excess_cytoplasm", "cytoplasm_fraction", "cytoplasm_max_fraction"),
)
HEAD_AND_NECK_RULES = {
    rule.setting: rule for rule in RULES if rule.defect in DEFECTS["head"] + DEFECTS["midpiece"]
}

_IMPLIES = {
    "coiled_tail": ("hairpin_tail", "bent_tail", "short_tail"),
    "hairpin_tail": ("bent_tail",),
}
_NAMED_SHARE = 0.5
"""Besides the worst, a defect is named if it alone takes this share of the score's allowance."""


def distinct(found: Collection[str]) -> tuple[str, ...]:
    """Put defects in their order, and name each form once: a coil has bends, but is one defect."""
    implied = {lesser for defect in found for lesser in _IMPLIES.get(defect, ())}
    named = set(found) - implied
    return tuple(defect for names in DEFECTS.values() for defect in names if defect in named)


def defects_the_user_limits(settings: GradeSettings) -> set[str]:
    """List the defects that a user's own limit decides. The score must not overrule it."""
    return {rule.defect for rule in RULES if getattr(settings, rule.setting) is not None}


def broken_rules(
    sperm: Measurements, settings: GradeSettings, rules_off: Collection[str] = ()
) -> Iterator[Finding]:
    """Check every limit, but for those in `rules_off` that the user has not set herself."""
    if (sperm.head_count or 0) > 1:
        yield "double_head", _beyond("head_count", sperm.head_count or 0, 1)
    if Flag.TAIL_CLUMPED in sperm.flags:
        yield "coiled_tail", "The tail lies in a clump, so it winds through more than a full turn."
    for rule in RULES:
        is_off = rule.setting in rules_off and getattr(settings, rule.setting) is None
        if not is_off and (excess := rule.excess(sperm, settings)):
            yield rule.defect, _beyond(rule.quantity, *excess)
    if settings.method == "limits" and sperm.head_shape in ("tapered", "pyriform", "amorphous"):
        yield (
            f"{sperm.head_shape}_head",
            f"The outline is most like that of {sperm.head_shape} heads.",
        )


def without_form(parts: set[str], settings: GradeSettings) -> Iterator[Finding]:
    if "midpiece" in parts:
        yield (
            "irregular_midpiece",
            "No regular midpiece can be made out. A normal one is about 4 µm long.",
        )
    if "tail" in parts and settings.tail_min_length_um:
        limit = f"The lower limit is {settings.tail_min_length_um:g} µm."
        yield "short_tail", f"At most a stump of tail follows the midpiece. {limit}"


def counted_against(sperm: Measurements, score: Score, penalties: np.ndarray) -> Iterator[Finding]:
    """Name what cost most, for a sperm that the score fails. `penalties` has one for each term."""
    lost: dict[str, float] = {}
    reasons: dict[str, str] = {}
    for number in np.argsort(-penalties):
        term = score.terms[number]
        value = QUANTITIES[term.quantity].of(sperm)
        if value is not None and penalties[number] > 0:
            lost[term.defect] = lost.get(term.defect, 0) + penalties[number]
            said, onset = QUANTITIES[term.quantity].compared(value, term.onset)
            side = "Over" if term.side > 0 else "Under"
            reasons.setdefault(term.defect, f"{said}. {side} {onset}, that counts against it.")
    least = min(max(lost.values(), default=0), _NAMED_SHARE * score.allowance)
    return ((defect, reasons[defect]) for defect in lost if lost[defect] >= least)


def _beyond(quantity: str, value: float, limit: float) -> str:
    said, bound = QUANTITIES[quantity].compared(value, limit)
    return f"{said}. The {'upper' if value > limit else 'lower'} limit is {bound}."


def in_order(defects: Collection[str]) -> tuple[str, ...]:
    """Sort defects as the tables have them, and leave out what is none."""
    return tuple(name for names in OF_PART.values() for name in names if name in defects)
