"""The docs list every flag, defect and reason, and no others."""

import re
from pathlib import Path

import pytest

from sperm_core.base.flags import Flag
from sperm_core.grade.defects import DEFECTS
from sperm_core.grade.results import SlideFlag, Ungraded

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "names"),
    [
        ("measuring.md", "Flags", Flag),
        ("grading.md", "Defects", sum(DEFECTS.values(), ())),
        ("grading.md", "Which sperm are graded", Ungraded),
        ("grading.md", "Slide flags", SlideFlag),
    ],
)
def test_the_table_matches_the_code(page, heading, names):
    section = (DOCS / page).read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n#")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(names)
