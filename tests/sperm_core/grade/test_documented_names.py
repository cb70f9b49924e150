"""The docs list every flag, defect and reason, and no others."""

import re
from pathlib import Path

import pytest

from sperm_core.base.flags import Flag
from sperm_core.grade.defects import DEFECTS
from sperm_core.grade.results import FieldFlag, SlideFlag, Ungraded
from sperm_core.preprocess.preprocess import ImageFlag

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "names"),
    [
        ("grading.md", "Defects", sum(DEFECTS.values(), ())),
        ("reference/flags.md", "Slide flags", SlideFlag),
        ("reference/flags.md", "Field flags", [*ImageFlag, *FieldFlag]),
        ("reference/flags.md", "Sperm flags", Flag),
        ("reference/flags.md", "Ungraded reasons", Ungraded),
    ],
)
def test_the_table_matches_the_code(page, heading, names):
    section = (DOCS / page).read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n#")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(names)
