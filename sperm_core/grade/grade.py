"""Grading one slide."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.grade.calibration import Calibration
from sperm_core.grade.defects import (
    DEFECTS,
    broken_rules,
    counted_against,
    defects_the_user_limits,
    distinct,
    without_form,
)
from sperm_core.grade.eligibility import Origin, formless_parts, parts_assessed, reason_not_to_grade
from sperm_core.grade.results import Grade, SlideSummary, Ungraded
from sperm_core.grade.scale import scale_is_implausible
from sperm_core.grade.score import Score, shipped_score
from sperm_core.grade.settings import GradeSettings
from sperm_core.grade.summary import summarise
from sperm_core.measure.measurements import Measurements


def grade_slide(
    sperm: Sequence[Measurements],
    settings: GradeSettings,
    score: Score | None = None,
    rules_off: Collection[str] = (),
    origins: Sequence[Origin] = (),
) -> tuple[list[Grade], SlideSummary]:
    """Grade each sperm, in the same order, and sum them up.

    A calibration gives `score` and `rules_off`. Without `origins`, the engine found all sperm in
    one field.
    """
    origins = origins or [Origin()] * len(sperm)
    trusted = [cell for cell in sperm if Flag.POOR_IMAGE not in cell.flags]
    is_misscaled = scale_is_implausible(trusted, settings)
    score = score or shipped_score()
    penalties = score.penalties(sperm, without=defects_the_user_limits(settings))
    grades = []
    for cell, lost, formless in zip(sperm, penalties, formless_parts(sperm, origins), strict=True):
        if Flag.POOR_IMAGE in cell.flags:
            grades.append(_ungraded(Ungraded.POOR_IMAGE))
        elif is_misscaled:
            grades.append(_ungraded(Ungraded.IMPLAUSIBLE_SCALE))
        else:
            grades.append(_grade_sperm(cell, settings, score, lost, formless, rules_off))
    return grades, summarise_slide(sperm, grades, settings)


def grade_calibrated(
    sperm: Sequence[Measurements],
    settings: GradeSettings,
    calibration: Calibration | None,
    origins: Sequence[Origin] = (),
) -> tuple[list[Grade], SlideSummary]:
    """Grade by a lab's own standard or, without one, by the default."""
    if calibration is None:
        return grade_slide(sperm, settings, origins=origins)
    return grade_slide(sperm, settings, calibration.score, calibration.rules_off, origins)


def summarise_slide(
    sperm: Sequence[Measurements],
    grades: Sequence[Grade],
    settings: GradeSettings,
    poor_field_share: float = 0,
    tiles: Sequence[str] = (),
) -> SlideSummary:
    """Sum up grades. For a scan, `tiles` names the tile of each sperm."""
    n_whole_tails = sum(
        grade.graded and cell.tail_length_um is not None
        for cell, grade in zip(sperm, grades, strict=True)
    )
    summary = summarise(grades, n_whole_tails, settings, poor_field_share, tiles)
    assessed = [pair for pair in zip(sperm, grades, strict=True) if pair[1].fully_assessed]
    seen_um = [cell.tail_visible_length_um for cell, _ in assessed if cell.tail_visible_length_um]
    if not seen_um:
        return summary
    return replace(
        summary,
        median_tail_seen_um=float(np.median(seen_um)),
        n_normal_little_tail=sum(
            not grade.defects and Flag.LITTLE_TAIL_SEEN in cell.flags for cell, grade in assessed
        ),
    )


def _grade_sperm(
    sperm: Measurements,
    settings: GradeSettings,
    score: Score,
    penalties: np.ndarray,
    formless: set[str],
    rules_off: Collection[str],
) -> Grade:
    normality = None if sperm.head_area_um2 is None else float(score.normality(penalties))
    if reason := reason_not_to_grade(sperm):
        return _ungraded(reason, normality)
    reasons: dict[str, str] = {}
    findings = [*broken_rules(sperm, settings, rules_off), *without_form(formless, settings)]
    assessed = parts_assessed(sperm) | formless
    if "midpiece" not in assessed:
        # What was not judged counts for nothing.
        penalties = penalties * [term.defect in DEFECTS["head"] for term in score.terms]
        normality = float(score.normality(penalties))
    if settings.method == "score" and (normality or 0) < settings.min_normality:
        findings += counted_against(sperm, score, penalties)
    for defect, why in findings:
        reasons.setdefault(defect, why)
    defects = distinct(reasons)
    fully_assessed = len(assessed) == len(DEFECTS)
    return Grade(
        graded=True,
        fully_assessed=fully_assessed,
        normality=normality,
        is_normal=not defects if defects or fully_assessed else None,
        defects=defects,
        defect_reasons=tuple(reasons[defect] for defect in defects),
        not_assessed=tuple(part for part in DEFECTS if part not in assessed),
    )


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
