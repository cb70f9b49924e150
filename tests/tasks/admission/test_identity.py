"""No order of runs, renames and shared pictures loses a patient's rows."""

import random
import shutil
from collections import defaultdict

import pytest
from PIL import Image, ImageDraw

from tasks.store.store import Store
from tests.support import UM_PER_PX, all_rows, rows, write_field, write_slide


def add_calibration(folder, name="calibration.png"):
    picture = Image.new("RGB", (200, 150), (225, 225, 225))
    ImageDraw.Draw(picture).rectangle((0, 0, len(name), 1), "grey")
    picture.save(folder / name)
    return folder


def ids(store):
    return [row["slide_id"] for row in rows(store, "slides")]


@pytest.mark.parametrize("is_same_place", [False, True])
def test_pictures_without_sperm_do_not_make_two_patients_one(tmp_path, run, store, is_same_place):
    def deliver(site, seed):
        folder = write_slide(tmp_path / site / "p18", seed)
        return add_calibration(add_calibration(folder), "logo.png")

    run(deliver("north", 1))
    before = all_rows(store)
    other = deliver("north" if is_same_place else "south", 2)
    assert "another patient" in run(other, expect=3).err
    assert all_rows(store) == before


def test_nor_do_controls_with_sperm(tmp_path, run, store):
    run(write_slide(tmp_path / "north" / "p18", 1, 2, 3))
    assert "another patient" in run(write_slide(tmp_path / "south" / "p18", 1, 2, 4), expect=3).err


def test_a_slide_may_lose_a_field_but_not_by_damage(tmp_path, run, store):
    run(folder := write_slide(tmp_path / "p", 1, 2, 3))
    before = all_rows(store)
    (folder / "f3.png").write_bytes(b"")
    assert "earlier result stays" in run(folder, expect=3).err
    assert all_rows(store) == before
    (folder / "f3.png").unlink()
    assert "gone from the input, and so from the tables: f3" in run(folder).err


def test_a_renamed_folder_takes_its_slide_along(archive, run, store):
    write_field((archive / "a").rename(archive / "c") / "f0.png", 4)
    assert "c: It was a, and was renamed" in run(archive).err
    assert ids(store) == ["b", "c"]
    assert {row["slide_id"] for row in rows(store, "sperm")} == {"b", "c"}
    assert "duplicate_slide" not in rows(store, "slides")[1]["flags"]
    assert "Nothing to compute" in run(archive).out


def test_a_rename_that_is_cut_short_is_finished(archive, run, store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (archive / "a").rename(archive / "c")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete", interrupt)
        run(archive, expect=1)
    assert ids(store) == ["a", "b"]
    run(archive)
    assert ids(store) == ["b", "c"]


def test_a_misfiled_copy_is_no_rename(archive, run, store):
    shutil.copytree(archive / "a", archive / "c")
    shutil.rmtree(archive / "a")
    assert "same images as a" in run(archive).err
    flagged = ["duplicate_slide" in row["flags"] for row in rows(store, "slides")]
    assert (ids(store), flagged) == (["a", "b", "c"], [True, False, True])


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_runs_and_renames_loses_a_patient(tmp_path, cli, store, seed):
    choose = random.Random(seed).choice
    places = [tmp_path / "in" / site / name for site in ("north", "south") for name in ("p1", "p2")]
    unused, patient_of, published = list(range(1, 12)), {}, {}
    for _ in range(16):
        folder, other = choose(places), choose(places)
        if not folder.exists() and len(unused) >= 2:
            patient = unused[-1]
            for _ in range(2):
                write_field(folder / f"n{unused[-1]}.png", unused[-1])
                patient_of[f"n{unused.pop()}"] = patient
            add_calibration(folder)
            write_field(folder / "control.png", 0)
        elif folder.exists() and not other.exists():
            other.parent.mkdir(exist_ok=True)
            folder = folder.rename(other)
        elif folder.exists() and choose([False, False, True]):
            shutil.rmtree(folder)
        given = choose([folder, folder.parent, tmp_path / "in"])
        options = ["--direct", "--um-per-px", UM_PER_PX, *choose([[], [], ["--prefix", "lab"]])]
        assert cli("run", given, "--out", store, *options).exit_status in (0, 2, 3)

        now = defaultdict(list)
        for row in rows(store, "fields"):
            if row["field_id"] in patient_of:
                now[patient_of[row["field_id"]]].append((row["field_id"], row["n_sperm"]))
        assert all(now[patient] == fields for patient, fields in published.items())
        assert all(len(fields) == 2 for fields in now.values())
        published = dict(now)
    assert len(published) >= 2
