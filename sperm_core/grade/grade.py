"""Grading one slide."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.grade.calibration import Calibration
from sperm_core.grade.defects import DEFECTS, PART_OF, RULES, defects_the_user_limits, named_defects
from sperm_core.grade.eligibility import Origin, formless_parts, parts_assessed, reason_not_to_grade
from sperm_core.grade.quantities import QUANTITIES
from sperm_core.grade.results import Grade, SlideSummary, Ungraded
from sperm_core.grade.scale import scale_fault
from sperm_core.grade.score import Score, Term, shipped_score
from sperm_core.grade.settings import GradeSettings
from sperm_core.grade.summary import summarise_slide
from sperm_core.measure.measurements import Measurements

_MOST_DEPARTURES_SAID = 3


def grade_slide(
    sperm: Sequence[Measurements],
    settings: GradeSettings,
    score: Score | None = None,
    rules_off: Collection[str] = (),
    origins: Sequence[Origin] = (),
) -> tuple[list[Grade], SlideSummary]:
    """Grade each sperm, in order, and sum them up. A calibration gives `score` and `rules_off`."""
    origins = origins or [Origin()] * len(sperm)
    score, fault = score or shipped_score(), scale_fault(sperm, origins, settings)
    limits = settings.in_force()
    # A limit that the user has set herself is never off.
    off = [name for name in rules_off if getattr(settings, name) is None]
    penalties = score.penalties(sperm, without=defects_the_user_limits(settings))
    grades = []
    for cell, lost, formless in zip(sperm, penalties, formless_parts(sperm, origins), strict=True):
        if withheld := Ungraded.POOR_IMAGE if Flag.POOR_IMAGE in cell.flags else fault:
            grades.append(_ungraded(withheld))
        else:
            grades.append(_grade_sperm(cell, limits, off, score, lost, formless))
    return grades, summarise_slide(sperm, grades, settings)


def grade_calibrated(
    sperm: Sequence[Measurements],
    settings: GradeSettings,
    calibration: Calibration | None,
    origins: Sequence[Origin] = (),
) -> tuple[list[Grade], SlideSummary]:
    """Grade by a lab's own standard or, without one, by the default."""
    score, rules_off = (calibration.score, calibration.rules_off) if calibration else (None, ())
    return grade_slide(sperm, settings, score, rules_off, origins)


def _grade_sperm(
    sperm: Measurements,
    limits: Mapping[str, Any],
    rules_off: Collection[str],
    score: Score,
    penalties: np.ndarray,
    formless: set[str],
) -> Grade:
    if reason := reason_not_to_grade(sperm):
        has_head = sperm.head_area_um2 is not None
        return _ungraded(reason, float(score.normality(penalties)) if has_head else None)
    assessed = parts_assessed(sperm) | formless
    if "midpiece" not in assessed:
        # What was not judged counts for nothing.
        penalties = penalties * [PART_OF[term.defect] == "head" for term in score.terms]
    normality, cut_off = float(score.normality(penalties)), limits["min_normality"]
    fails = limits["method"] == "score" and normality < cut_off
    failed = _failed_parts(sperm, score, penalties, cut_off) if fails else {}
    # A limit that is off fails no sperm, but still says what is wrong with a part that failed.
    rules = [r for r in RULES if r.setting not in rules_off or PART_OF[r.defect] in failed]
    defects = named_defects(sperm, rules, limits, formless, failed)
    fully_assessed = len(assessed) == len(DEFECTS)
    return Grade(
        graded=True,
        fully_assessed=fully_assessed,
        normality=normality,
        is_normal=not defects if defects or fully_assessed else None,
        defects=tuple(defects),
        defect_reasons=tuple(defects.values()),
        not_assessed=tuple(part for part in DEFECTS if part not in assessed),
    )


def _failed_parts(
    sperm: Measurements, score: Score, penalties: np.ndarray, cut_off: float
) -> dict[str, list[Term]]:
    """Blame each part that would fail by itself, or else the one that lost most."""
    terms: dict[str, list[int]] = {}
    for number in np.argsort(-penalties).tolist():
        term = score.terms[number]
        if penalties[number] > 0 and QUANTITIES[term.quantity].of(sperm) is not None:
            terms.setdefault(PART_OF[term.defect], []).append(number)
    normality = {part: score.normality(penalties[numbers]) for part, numbers in terms.items()}
    return {
        part: [score.terms[number] for number in terms[part][:_MOST_DEPARTURES_SAID]]
        for part, left in normality.items()
        if left < cut_off or left == min(normality.values())
    }


def _ungraded(reason: Ungraded, normality: float | None = None) -> Grade:
    return Grade(
        graded=False,
        ungraded_reason=reason.value,
        fully_assessed=False,
        normality=normality,
        defects=(),
        defect_reasons=(),
        not_assessed=tuple(DEFECTS),
    )
