"""Export, correct, run again."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sperm_core.formats.labelme import encode_labelme
from sperm_core.formats.parsing import encode_mask
from tests.support import SHAPE, STAGES, all_rows, rows, small_smear, snapshot, write_field


@pytest.fixture
def export(cli, store, tmp_path):
    def call(form, to="labels", expect=0):
        outcome = cli("export", store, "--format", form, "--to", tmp_path / to)
        assert outcome.exit_status == expect, outcome
        return tmp_path / to

    return call


def edit(file, change):
    content = json.loads(file.read_text())
    content["shapes"] = change(content["shapes"])
    file.write_text(json.dumps(content, indent=2))


def without_second_tail(shapes):
    return [one for one in shapes if (one["group_id"], one["label"]) != (2, "Tail")]


def sources(store):
    return [row["mask_source"] for row in rows(store, "sperm")]


@pytest.mark.parametrize("form", ["parsing", "labelme"])
def test_an_unedited_export_is_still_the_engines(archive, run, store, export, computed, form):
    before = all_rows(store)
    run(archive, "--labels", export(form))
    assert computed() == {"ingest": 2}
    assert all_rows(store) == before


def test_a_correction_is_measured_and_outlives_everything(
    archive, run, store, export, cli, computed
):
    before, labels = rows(store, "sperm"), export("labelme")
    stale = export("labelme", "stale")
    edit(labels / "b" / "f1.json", without_second_tail)
    run(archive, "--labels", labels)

    assert computed() == {"ingest": 2} | dict.fromkeys(STAGES[3:], 1)
    assert sources(store) == ["engine"] * 5 + ["labels"]
    *_, untouched, corrected = rows(store, "sperm")
    assert untouched | {"result_id": ""} == before[4] | {"result_id": ""}
    assert (corrected["tail_length_um"], corrected["confidence"]) == (None, None)
    assert [row["mask_source"] for row in rows(store, "fields")] == ["engine", "engine", "labels"]

    shutil.rmtree(labels)
    run(archive, "--labels", stale, "--set", "untangle.min_confidence=0.02", "--replace")
    assert cli("prune", store, "--yes").exit_status == 0
    shutil.rmtree(store / "artifacts" / "untangle")
    run(archive)
    assert sources(store) == ["engine"] * 5 + ["labels"]

    run(archive, "--drop-labels")
    assert sources(store) == ["engine"] * 6


@pytest.mark.parametrize("form", ["parsing", "labelme"])
def test_an_emptied_field_stays_empty(archive, run, store, export, tmp_path, form):
    labels = export(form)
    if form == "labelme":
        edit(labels / "b" / "f1.json", lambda shapes: [])
    for mask in labels.glob("b/*.png"):
        mask.unlink()
    run(archive, "--labels", labels)
    run(archive)
    assert [row["n_sperm"] for row in rows(store, "fields")] == [2, 2, 0]
    run(archive, "--labels", export(form, "again"), out=tmp_path / "new")
    assert [row["n_sperm"] for row in rows(tmp_path / "new", "fields")] == [2, 2, 0]


@pytest.mark.parametrize("form", ["parsing", "labelme"])
def test_an_export_never_overwrites_an_edit(archive, run, export, form):
    labels = export(form)
    if form == "labelme":
        edit(labels / "b" / "f1.json", without_second_tail)
    else:
        mask = np.array(Image.open(labels / "b" / "f1-2.png"))
        Image.fromarray(np.where(mask == 5, 0, mask)).save(labels / "b" / "f1-2.png")
    edited = snapshot(labels / "b")
    export(form, expect=3)
    run(archive, "--labels", labels)
    export(form)
    assert snapshot(labels / "b") == edited


def test_a_labs_own_masks_are_measured_and_scored(archive, run, store, cli, tmp_path):
    labels = tmp_path / "labels"
    labels.mkdir()
    for number, one in enumerate(small_smear(3).sperm, 1):
        (labels / f"f1-{number}.png").write_bytes(encode_mask(one, SHAPE))
    (labels / "typo-1.png").touch()
    assert "match no field: typo-1.png" in run(archive / "b", "--labels", labels).err
    assert rows(store, "sperm")[-1]["tail_length_um"] == pytest.approx(27, rel=0.02)

    shutil.copytree(labels, tmp_path / "truth" / "b")
    outcome = cli("evaluate", store, "--labels", tmp_path / "truth")
    assert json.loads(outcome.out)["whole_iou"] == 100
    assert "a person's, not the engine's" in outcome.err


def test_a_bad_label_file_leaves_the_earlier_result(archive, run, store, export, tmp_path):
    labels = export("labelme")
    edit(labels / "a" / "f1.json", without_second_tail)
    run(archive, "--labels", labels)
    edit(labels / "a" / "f1.json", lambda shapes: [shapes[0] | {"label": "neck"}])
    before = all_rows(store)
    for options in ([], ["--replace"]):
        assert "'neck' is not a part" in run(archive, "--labels", labels, *options, expect=3).err
        assert all_rows(store) == before
    run(archive, "--labels", labels, expect=3, out=tmp_path / "new")
    first, second, _ = rows(tmp_path / "new", "fields")
    assert (first["status"], second["status"]) == ("failed", "ok")
    assert "f1.json: 'neck' is not a part" in first["error"]
    run(archive)
    assert sources(store)[:2] == ["engine", "labels"]


def test_labels_never_move_to_another_image(archive, run, store, export):
    labels = export("labelme")
    edit(labels / "a" / "f1.json", without_second_tail)
    run(archive, "--labels", labels)
    write_field(archive / "a" / "f1.png", 11)
    assert "exported for another image" in run(archive, "--labels", labels, expect=3).err
    run(archive)
    assert rows(store, "fields")[0]["flags"] == ["labels_outdated"]
    assert sources(store) == ["engine"] * 6


def test_a_labs_own_labels_do_not_move_to_a_retaken_image(archive, run, store):
    file = encode_labelme(small_smear(1).sperm, SHAPE, "f1.png", "", corrected=True)
    (archive / "a" / "f1.json").write_text(json.dumps({"shapes": json.loads(file)["shapes"]}))
    run(archive, "--labels", archive)
    assert sources(store)[:2] == ["labels"] * 2
    write_field(archive / "a" / "f1.png", 11)
    assert "drawn on an earlier image" in run(archive, "--labels", archive).err
    assert sources(store) == ["engine"] * 6


def test_an_older_correction_does_not_undo_a_newer(archive, run, store, export):
    first = export("labelme", "first")
    edit(first / "b" / "f1.json", without_second_tail)
    run(archive, "--labels", first)
    second, untouched = export("labelme", "second"), export("labelme", "untouched")
    edit(second / "b" / "f1.json", lambda shapes: [])
    run(archive, "--labels", second)
    for stale in (first, untouched):
        assert "newer labels of f1" in run(archive, "--labels", stale).err
        assert rows(store, "slides")[1]["n_sperm"] == 0
    run(archive, "--labels", first, "--drop-labels")
    assert sources(store)[4:] == ["engine", "labels"]


def test_corrections_find_a_slide_under_another_id(archive, run, store, export):
    labels = export("labelme")
    edit(labels / "b" / "f1.json", without_second_tail)
    run(archive, "--prefix", "site", "--labels", labels)
    assert sources(store)[4:] == ["engine", "labels"]
    (archive / "b").rename(archive / "renamed")
    run(archive)
    assert sources(store)[4:] == ["engine", "labels"]
    assert [row["slide_id"] for row in rows(store, "slides")] == ["a", "renamed"]


def test_a_remark_is_not_overwritten(archive, export):
    file = export("labelme") / "b" / "f1.json"
    edit(file, lambda shapes: [shapes[0] | {"description": "ask Ann"}, *shapes[1:]])
    export("labelme")
    assert "ask Ann" in file.read_text()


def test_a_sperm_keeps_its_id_when_a_neighbour_is_deleted_or_added(archive, run, store, export):
    def heads():
        of_b = (row for row in rows(store, "sperm") if row["slide_id"] == "b")
        return {row["sperm_id"]: (row["head_x_px"], row["head_y_px"]) for row in of_b}

    before, labels = heads(), export("labelme")
    file = labels / "b" / "f1.json"
    first = [shape for shape in json.loads(file.read_text())["shapes"] if shape["group_id"] == 1]
    edit(file, lambda shapes: [shape for shape in shapes if shape not in first])
    run(archive, "--labels", labels)
    assert heads() == {2: before[2]}

    # What is drawn anew is another sperm, even in the first place of the file.
    edit(file, lambda shapes: first + without_second_tail(shapes))
    run(archive, "--labels", labels)
    assert heads() == {2: pytest.approx(before[2], abs=1), 3: pytest.approx(before[1], abs=1)}

    masks = export("parsing", "masks") / "b"
    assert sorted(file.name for file in masks.glob("*.png")) == ["f1-2.png", "f1-3.png"]
    assert sorted(json.loads((masks / "scores.json").read_text())) == ["f1-2.png", "f1-3.png"]
    coco = json.loads((export("coco", "coco") / "b" / "coco.json").read_text())
    assert {annotation["sperm_id"] for annotation in coco["annotations"]} == {2, 3}
    shapes = json.loads((export("labelme", "again") / "b" / "f1.json").read_text())["shapes"]
    assert {shape["group_id"] for shape in shapes} == {2, 3}

    run(archive, "--drop-labels")
    assert heads() == before
