"""The `samples` table, and sheets without paths."""

import shutil
from functools import partial
from itertools import count

import pytest

import spermflow
from spermflow.cli.main import execute
from tests.disturbances import killed_after
from tests.support import rows, snapshot, write_slide


@pytest.fixture
def sheet(tmp_path):
    def write(text):
        (tmp_path / "sheet.csv").write_text(text)
        return tmp_path / "sheet.csv"

    return write


def samples(store):
    return {
        row["sample_id"]: (row["n_slides"], row["n_assessed"]) for row in rows(store, "samples")
    }


def test_slides_are_pooled_and_a_copy_counts_once(archive, store, run, sheet):
    assert samples(store) == {"a": (1, 4), "b": (1, 2)}
    shutil.copytree(archive / "b", archive / "copy")
    lines = [f"{name},archive/{name},P7" for name in ("a", "b", "copy")]
    run(sheet("\n".join(["slide_id,path,Sample ID", *lines])))
    (sample,) = spermflow.open(store).samples.to_dict("records")
    n_normal = sum(row["n_normal"] for row in rows(store, "slides")[:2])
    assert samples(store) == {"P7": (2, 6)}
    assert (sample["percent_normal"], sample["n_more_needed"]) == (100 * n_normal / 6, 194)
    assert sample["replicates_agree"] is not None
    # It stays so when the folders are run without the sheet.
    assert "Nothing to compute" in run(archive).out


def test_a_prefix_keeps_two_sites_samples_apart(tmp_path, store, run, sheet):
    for seed, site in enumerate(("north", "south"), 1):
        write_slide(tmp_path / site, seed)
        run(sheet(f"slide_id,path,sample_id\n1,{site},S1\n"), "--prefix", site)
    assert list(samples(store)) == ["north/S1", "south/S1"]


def test_a_sample_has_no_figure_until_all_its_slides_are_up_to_date(archive, store, run, sheet):
    run(sheet("slide_id,sample_id\na,S\nb,S\n"))
    for slide, flags in (("a", ["mixed_analyses"]), ("b", [])):
        run(archive / slide, "--replace", "--set", "grade.min_sperm=1")
        (sample,) = rows(store, "samples")
        assert (
            (sample["percent_normal"] is None)
            == ("mixed_analyses" in sample["flags"])
            == bool(flags)
        )


def test_a_sheet_without_paths_needs_no_images(archive, store, run, sheet, tmp_path, computed):
    run(archive, "--analysis", "trial")
    before = rows(store, "slides")
    archive.rename(tmp_path / "away")
    run(sheet("slide_id,sample_id,age\na,S,31\nb,S,\n"), um_per_px=None)
    assert computed() == {"publish": 2}
    run(sheet("slide_id,sample_id,site\nb,T,north\n"), um_per_px=None)
    for folder in (store, store / "analyses" / "trial"):
        assert samples(folder) == {"S": (1, 4), "T": (1, 2)}
    expected = [{"sample_id": "S", "age": "31"}, {"sample_id": "T", "site": "north"}]
    assert [row["metadata"] for row in rows(store, "slides")] == expected

    (tmp_path / "away").rename(archive)
    run(archive)
    after = rows(store, "slides")
    assert [row["metadata"] for row in after] == expected
    assert [row["analysed_at"] for row in after] == [row["analysed_at"] for row in before]


def test_it_also_describes_new_slides(tmp_path, store, run, sheet):
    write_slide(tmp_path / "beside", 1)
    run(sheet("slide_id,sample_id\nbeside,S\n"))
    write_slide(tmp_path / "in" / "new", 2)
    text = "slide_id,sample_id,um_per_px\nnew,T,0.1\nbeside,T,\ntypo,T,\n"
    outcome = run(tmp_path / "in", "--sheet", sheet(text), um_per_px=None)
    assert "match no slide: typo" in outcome.err
    assert samples(store) == {"T": (2, 4)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide_id,age\na,1\ntypo,2\n", "row 3: the store has no slide 'typo'"),
        ("slide_id,um_per_px\na,0.2\n", "row 2: um_per_px is 0.2, but the slide was analysed"),
    ],
)
def test_what_it_cannot_do_is_refused(archive, store, run, sheet, text, cause):
    before = snapshot(store)
    assert cause in run(sheet(text), expect=2).err
    assert snapshot(store) == before


def test_a_kill_while_a_slide_changes_its_sample(archive, store, run, sheet, tmp_path):
    run(sheet("slide_id,sample_id\na,S\nb,S\n"))
    moved, sperm = sheet("slide_id,sample_id\nb,T\n"), rows(store, "sperm")
    for n_writes in count():
        copy = shutil.copytree(store, tmp_path / str(n_writes))
        command = ["run", str(moved), "--out", str(copy), "--direct"]
        if not killed_after(n_writes, partial(execute, command)):
            break
        run(moved, out=copy)
        assert samples(copy) == {"S": (1, 4), "T": (1, 2)}
        result_id = rows(copy, "slides")[1]["result_id"]
        for old, new in zip(sperm, rows(copy, "sperm"), strict=True):
            assert new == old | ({"result_id": result_id} if old["slide_id"] == "b" else {})
    assert n_writes > 8
