"""A flag, reason or defect that is added to the code needs its row in console/words.py."""

import pytest

from sperm_core.base.flags import Flag
from sperm_core.grade.defects import DEFECTS, OF_PART, UNSPECIFIED_DEFECT
from sperm_core.grade.results import FieldFlag, SlideFlag, Ungraded
from sperm_core.grade.sample import SampleFlag
from sperm_core.preprocess.preprocess import ImageFlag
from spermflow.console.words import TERMS, term
from spermflow.report.templating import percent


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("sample", SampleFlag),
        ("slide", SlideFlag),
        ("field", [*ImageFlag, *FieldFlag]),
        ("sperm", Flag),
        ("ungraded", Ungraded),
        ("defect", sum(OF_PART.values(), (UNSPECIFIED_DEFECT,))),
    ],
)
def test_every_name_in_the_code_has_its_row_and_no_other_has(kind, names):
    assert sorted(TERMS[kind]) == sorted(names)
    for name in names:
        assert term(kind, name).meaning.endswith(".")
        assert bool(term(kind, name).action) == (kind in ("sample", "slide", "field"))


def test_a_defect_is_marked_on_its_own_part():
    for part, names in DEFECTS.items():
        fitting = {"head", "acrosome", "vacuole"} if part == "head" else {part}
        assert {term("defect", name).part for name in names} <= fitting


def test_the_words_give_the_limit_that_was_used():
    assert "Fewer than 200 " in term("slide", "too_few_sperm").meaning
    assert "Fewer than 400 " in term("slide", "too_few_sperm", {"min_sperm": 400}).meaning


def test_a_figure_below_the_reference_limit_is_never_rounded_up_to_it():
    assert [percent(value) for value in (3.94, 3.96, 3.999, 4)] == ["3.9", "3.96", "3.99", "4.0"]
