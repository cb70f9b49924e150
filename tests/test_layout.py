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
