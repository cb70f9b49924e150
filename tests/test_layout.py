import re
from collections import Counter

from tests.conftest import ROOT

MOST_MODULES = 12


def test_no_folder_has_more_modules_than_a_reader_takes_in():
    roots = [file.parent for file in ROOT.glob("*/__init__.py")]
    sizes = Counter(
        str(file.parent.relative_to(ROOT))
        for root in {*roots, ROOT / "benchmarks", ROOT / "tests"}
        for file in root.rglob("*.py")
        if file.name != "__init__.py"
    )
    assert "sperm_core/grade" in sizes
    crowded = {folder: size for folder, size in sizes.items() if size > MOST_MODULES}
    assert crowded == {}, "group these by subject"


def test_the_files_that_the_developers_guide_names_exist():
    guide = (ROOT / "docs" / "developing.md").read_text("utf-8")
    named = re.findall(r"`((?:sperm_core|tasks|flows|spermflow|deployments)/[\w/.]*)`", guide)
    assert len(named) > 50
    assert [name for name in named if not (ROOT / name).exists()] == []
