"""The examples in docs/research/queries.md, on a real store."""

import re
import shutil
from collections import Counter

import duckdb
import pytest

from tests.conftest import ROOT
from tests.support import rows, write_field, write_slide


def examples(language):
    page = (ROOT / "docs" / "research" / "queries.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_documented_queries_give_the_right_answers(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_slide(tmp_path / "in" / "p1" / "a", 1, 2)
    write_slide(tmp_path / "in" / "p1" / "b", 3)
    shutil.copytree(tmp_path / "in" / "p1" / "b", tmp_path / "in" / "p1" / "copy")
    write_field(tmp_path / "field.png", 1)
    # Of each field's two heads, one has 10.1 µm² and one 11 µm².
    run(
        tmp_path / "in",
        "--set",
        "grade.head_max_area_um2=10.55",
        "--set",
        "grade.min_normality=0",
        out="results",
    )
    sperm = rows("results", "sperm")

    slides, defects, tails, pooled = (duckdb.sql(query).fetchall() for query in examples("sql"))
    assert [row[:3] for row in slides] == [("p1/a", 4, 50), ("p1/b", 2, 50), ("p1/copy", 2, 50)]
    assert dict(defects) == Counter(defect for row in sperm for defect in row["defects"]) != {}
    assert tails[0] == ("p1/a", 4, pytest.approx(27, rel=0.07))
    assert pooled == [("p1", 1, 4, 50)]

    names = {}
    for example in examples("python"):
        exec(example, names)
    assert names["pooled"].loc["p1"].tolist() == pytest.approx([2, 4, 50, 6.76, 93.24], abs=0.01)
    assert names["profile"].centreline_width_um.median() == pytest.approx(0.42, abs=0.1)
    assert len(names["table"]) == len(names["masks"]) == 2
