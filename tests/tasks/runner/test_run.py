"""From images to rows."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

import sperm_core
from tasks.runner.recorder import Recorder
from tasks.store.layout import run_path
from tasks.store.store import open_store
from tests.support import (
    SHAPE,
    STAGES,
    UM_PER_PX,
    rows,
    small_smear,
    write_field,
    write_slide,
)


def test_rows_hold_the_drawn_geometry(first_run):
    sperm = [row for row in rows(first_run / "store", "sperm") if row["slide_id"] == "b"]
    assert len(sperm) == 2
    for row, truth in zip(sperm, small_smear(3).geometry, strict=True):
        assert row["head_y_px"] * UM_PER_PX == pytest.approx(truth.head_y_um, abs=0.2)
        assert row["head_length_um"] == pytest.approx(truth.head_length_um, rel=0.05)
        assert row["head_width_um"] == pytest.approx(truth.head_width_um, rel=0.05)
        area = np.pi / 4 * truth.head_length_um * truth.head_width_um
        assert row["head_area_um2"] == pytest.approx(area, rel=0.07)
        assert row["tail_length_um"] == pytest.approx(truth.tail_length_um, rel=0.07)


def test_the_three_tables_agree(first_run):
    slides, fields, sperm = (
        pd.read_parquet(first_run / "store" / "tables" / name).sort_values("slide_id")
        for name in ("slides", "fields", "sperm")
    )
    assert slides[["slide_id", "n_fields", "n_sperm"]].values.tolist() == [["a", 2, 4], ["b", 1, 2]]
    assert fields.n_sperm.tolist() == [2, 2, 2]
    assert set(slides.result_id) == set(fields.result_id) == set(sperm.result_id)
    assert slides.result_id.is_unique


def test_a_notebook_gets_the_rows_of_a_run(first_run):
    published = [row for row in rows(first_run / "store", "sperm") if row["slide_id"] == "b"]
    direct = sperm_core.analyse(first_run / "archive" / "b" / "f1.png", um_per_px=UM_PER_PX).rows()
    for name in ("sperm_id", "confidence", "head_length_um", "tail_length_um"):
        assert [row[name] for row in direct] == pytest.approx(
            [row[name] for row in published], 1e-3
        )


def test_masks_are_plain_zarr_with_crossing_sperm_on_two_layers(first_run):
    groups = [zarr.open_group(path, mode="r") for path in first_run.rglob("masks.zarr")]
    masks = next(group for group in groups if group["0"].shape[0] == 1)
    assert masks["0"].shape == (1, 2, *SHAPE)
    layers = masks["0"][0]
    assert (layers % 10 == 5).all(axis=0).any()
    assert [set(np.unique(layer // 10)) for layer in layers] == [{0, 1}, {0, 2}]
    (scale,) = masks.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert scale["scale"][-2:] == [UM_PER_PX, UM_PER_PX]


def test_the_run_is_recorded(first_run, cli):
    record = json.loads(cli("status", first_run / "store", "--json").out)
    assert record["stages"] == {s: {"computed": 2, "cached": 0, "failed": 0} for s in STAGES}
    assert (record["state"], record["exit_code"]) == ("finished", 0)
    assert record["analysis"]["settings"]["grade.acrosome_min_fraction"] == "auto"
    assert len(record["analysis"]["weights"]["segment.weights"]) == 64
    assert record["versions"]["numpy"] == np.__version__
    assert record["run_id"] in cli("status", first_run / "store", "--run", record["run_id"]).out


def test_unreadable_images_fail_alone_and_blank_ones_do_not(tmp_path, run, store, computed):
    slide = write_slide(tmp_path / "slide", 1)
    Image.new("RGB", (200, 100), (220, 220, 220)).save(slide / "blank.png")
    (slide / "text.jpg").write_text("not an image")
    whole = write_field(slide / "cut.jpg", 2).read_bytes()
    (slide / "cut.jpg").write_bytes(whole[: len(whole) // 2])

    outcome = run(slide, expect=3)

    assert "field text: The file is not a JPEG" in outcome.err
    fields = {row["field_id"]: row for row in rows(store, "fields")}
    assert {name: (row["status"], row["n_sperm"]) for name, row in fields.items()} == {
        "blank": ("ok", 0),
        "cut": ("failed", None),
        "f1": ("ok", 2),
        "text": ("failed", None),
    }
    assert "truncated" in fields["cut"]["error"]
    assert rows(store, "slides")[0]["n_fields_failed"] == 2
    assert "field text" in run(slide, expect=3).err
    assert computed() == {}


def test_a_slide_with_no_sperm_has_no_percentage(tmp_path, run, store):
    Image.new("L", (64, 64), 200).save(tmp_path / "glass.png")
    run(tmp_path / "glass.png")
    (slide,) = rows(store, "slides")
    assert (slide["slide_id"], slide["n_sperm"], slide["percent_normal"]) == ("glass", 0, None)
    assert rows(store, "sperm") == []


def test_two_files_with_one_id_fail_their_slide(tmp_path, run, store):
    write_field(write_slide(tmp_path / "in" / "clash", 1) / "f1.jpg", 2)
    write_slide(tmp_path / "in" / "fine", 3)
    assert "f1.jpg and f1.png" in run(tmp_path / "in", expect=3).err
    assert [row["slide_id"] for row in rows(store, "slides")] == ["fine"]


def test_a_copy_of_a_field_is_counted_once(tmp_path, run, store):
    run(write_slide(tmp_path / "slide", 1, 1))
    assert [row["duplicate_of"] for row in rows(store, "sperm")] == [None, None, "f1/1", "f1/2"]
    assert sum(row["graded"] for row in rows(store, "sperm")) == 2
    assert rows(store, "slides")[0]["n_graded"] == 2


def test_odd_names_stay_text(tmp_path, run, store):
    write_field(tmp_path / "in" / "[bold] Müller 精子" / os.fsdecode(b"caf\xe9.png"), 1)
    outcome = run(tmp_path / "in", "--prefix", "site")
    (field,) = rows(store, "fields")
    assert (field["slide_id"], field["field_id"]) == ("site/[bold] Müller 精子", "caf\\xe9")
    assert "[bold]" in outcome.out


def test_status_knows_what_a_killed_run_published(archive, run, cli, store, monkeypatch):
    saved = []
    monkeypatch.setattr(
        Recorder, "_save", lambda self: saved.append(self.record.model_copy(deep=True))
    )
    write_slide(archive / "c", 4)
    run(archive)
    # All that is left of it is the record from its start, whose lease has run out.
    assert (saved[0].state, saved[0].published) == ("running", [])
    open_store(store).save(
        run_path(saved[0].run_id), saved[0].model_copy(update={"lease_until": 0})
    )
    record = json.loads(cli("status", store, "--json").out)
    assert (record["state"], record["published"]) == ("aborted", ["c"])
