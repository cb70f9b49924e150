"""Grading one slide."""

from collections.abc import Sequence

from sperm_core.grade.defects import DEFECTS, find_defects
from sperm_core.grade.eligibility import reason_not_to_grade
from sperm_core.grade.results import Grade, SlideSummary, Ungraded
from sperm_core.grade.scale import scale_is_implausible
from sperm_core.grade.settings import GradeSettings
from sperm_core.grade.summary import summarise
from sperm_core.measure.measurements import Measurements

# No mask has a class for residual cytoplasm, so it is never assessed.
_CATEGORIES = (*DEFECTS, "cytoplasm")


def grade_slide(
    sperm: Sequence[Measurements], settings: GradeSettings
) -> tuple[list[Grade], SlideSummary]:
    """A grade for each sperm, in the same order, and the slide's summary."""
    if scale_is_implausible(sperm, settings):
        grades = [_ungraded(Ungraded.IMPLAUSIBLE_SCALE)] * len(sperm)
    else:
        grades = [_grade_sperm(cell, settings) for cell in sperm]
    return grades, summarise_slide(sperm, grades, settings)


def summarise_slide(
    sperm: Sequence[Measurements], grades: Sequence[Grade], settings: GradeSettings
) -> SlideSummary:
    n_whole_tails = sum(
        grade.graded and cell.tail_length_um is not None
        for cell, grade in zip(sperm, grades, strict=True)
    )
    return summarise(grades, n_whole_tails, settings)


def _grade_sperm(sperm: Measurements, settings: GradeSettings) -> Grade:
    if reason := reason_not_to_grade(sperm):
        return _ungraded(reason)
    by_part = find_defects(sperm, settings)
    defects = tuple(defect for found in by_part.values() for defect in found)
    # A head's outline can show a defect, but without its parts it cannot show that there is none.
    assessed = by_part.keys() - ({"head"} if sperm.acrosome_fraction is None else set())
    fully_assessed = len(assessed) == len(DEFECTS)
    return Grade(
        graded=True,
        fully_assessed=fully_assessed,
        is_normal=not defects if defects or fully_assessed else None,
        defects=defects,
        not_assessed=tuple(part for part in _CATEGORIES if part not in assessed),
    )


def _ungraded(reason: Ungraded) -> Grade:
    return Grade(
        graded=False,
        ungraded_reason=reason.value,
        fully_assessed=False,
        defects=(),
        not_assessed=_CATEGORIES,
    )
