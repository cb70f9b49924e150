"""A format 1 store, with a correction, a failed field and a tombstone, meets this release."""

import json
import shutil
from functools import partial
from itertools import count

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

import spermflow
from spermflow.cli.main import execute
from tasks.publishing.upgrade import ready_to_write, upgrade
from tasks.results.published import published_fields
from tasks.store.slides import all_slides, is_published
from tasks.store.store import open_store
from tasks.store.tables import SCHEMAS, TABLES
from tests.conftest import ROOT
from tests.disturbances import killed_after
from tests.support import UM_PER_PX, all_rows, rows, snapshot, without_nulls


@pytest.fixture
def old(tmp_path, store):
    """The rows as they were published."""
    shutil.unpack_archive(ROOT / "tests" / "stores" / "format-1.zip", tmp_path)
    return {table: rows(store, table) for table in TABLES}


def assert_holds(folder, old):
    for table, expected in old.items():
        found = [{name: row[name] for name in expected[0]} for row in rows(folder, table)]
        assert found == expected


def of_slide(old, slide_id):
    return {table: [row for row in old[table] if row["slide_id"] == slide_id] for table in old}


def test_reading_changes_nothing(old, store, cli, tmp_path):
    before = snapshot(store)
    results = spermflow.open(store)
    assert results.samples.n_assessed.tolist() == [row["n_assessed"] for row in old["slides"]]
    assert results.problems[["slide_id", "field_id"]].values.tolist() == [["plain", "broken"]]
    assert "Open in the store: 1 problem" in cli("status", store).out
    assert cli("export", store, "--format", "xlsx", "--to", tmp_path / "out").exit_status == 0
    assert "2 slides" in cli("analyses", store).out
    assert snapshot(store) == before


def test_a_refused_run_changes_nothing_and_a_named_one_no_table(old, store, run, tmp_path):
    before = snapshot(store)
    assert "--replace" in run(tmp_path / "archive", expect=2).err
    assert snapshot(store) == before

    before = snapshot(store / "tables")
    run(tmp_path / "archive", "--analysis", "new", expect=3)
    assert snapshot(store / "tables") == before
    # The older release would prune what the named analysis needs.
    assert json.loads((store / "spermflow-store.json").read_text())["format_version"] == 3
    assert len(spermflow.open(store).samples) == 2


def test_an_upgrade_keeps_every_old_row(old, store, run, cli, tmp_path):
    old_id = old["slides"][0]["analysis_id"]
    assert "Passed over 1 slide" in run(tmp_path / "archive", "--replace", expect=3).out
    assert_holds(store / "analyses" / old_id, old)
    assert [row["slide_id"] for row in rows(store, "slides")] == ["corrected", "plain"]
    assert rows(store, "sperm")[0]["mask_source"] == "labels"
    assert all(row["analysed_at"] for row in rows(store, "slides"))

    found = json.loads(cli("compare", store, old_id, "current", "--json").out)
    assert (found["n_slides"], found["n_sperm_matched"]) == (2, 5)
    assert "the code of grade" in found["differences"]
    assert cli("prune", store, "--yes").exit_status == 0
    to = "--to", tmp_path / "then"
    assert cli("export", store, "--analysis", old_id, "--format", "parsing", *to).exit_status == 0
    assert len(list(tmp_path.glob("then/*/*.png"))) == 5


@pytest.mark.parametrize(("updated", "left"), [("plain", "corrected"), ("corrected", "plain")])
def test_no_reader_misses_a_column_when_some_slides_are_old(
    old, store, run, tmp_path, updated, left
):
    run(tmp_path / "archive" / updated, "--replace", expect=3 if updated == "plain" else 0)
    for table, schema in SCHEMAS.items():
        folder = store / "tables" / table
        assert list(pd.read_parquet(folder)) == schema.names
        assert duckdb.sql(f"from '{folder}/*.parquet'").df().columns.tolist() == schema.names
    sperm = pd.read_parquet(store / "tables" / "sperm")
    assert (sperm.normality.notna() == (sperm.slide_id == updated)).all()
    stayed, before = of_slide(all_rows(store), left)["sperm"], of_slide(old, left)["sperm"]
    for row, was in zip(without_nulls(stayed), without_nulls(before), strict=True):
        by_engine = {f"engine_{name}": was[name] for name in ("is_normal", "defects")}
        assert row == was | by_engine | {"verdict_source": "engine"}


def test_a_kill_after_each_write_of_the_migration(old, store, tmp_path):
    def content(folder):
        files = {file.relative_to(folder) for file in snapshot(folder)}
        return files, {table: rows(folder, table) for table in SCHEMAS}

    whole = shutil.copytree(store, tmp_path / "whole")
    upgrade(open_store(whole))
    expected = content(whole)
    for n_writes in count():
        copy = shutil.copytree(store, tmp_path / str(n_writes))
        opened = open_store(copy)
        if not killed_after(n_writes, partial(upgrade, opened)):
            break
        assert_holds(copy, old)
        assert sum(len(list(published_fields(opened, slide))) for slide in all_slides(opened)) == 3
        results = spermflow.open(copy)
        assert (len(results.samples), len(results.problems)) == (2, 1)
        ready_to_write(opened)
        shutil.rmtree(copy / "leases", ignore_errors=True)
        assert content(copy) == expected
        assert all(is_published(opened, slide) for slide in all_slides(opened))
    assert n_writes > 12


def test_a_kill_after_each_write_of_replacing(old, store, run, tmp_path):
    slide, old = tmp_path / "archive" / "plain", of_slide(old, "plain")
    # This fills the cache, so that the writes below are those of publishing.
    run(slide, "--analysis", "new", expect=3)
    upgrade(open_store(store))
    for n_writes in count():
        copy = shutil.copytree(store, tmp_path / str(n_writes))
        command = ["run", slide, "--out", copy, "--um-per-px", UM_PER_PX, "--direct", "--replace"]
        if not killed_after(n_writes, partial(execute, list(map(str, command)))):
            break
        run(slide, "--replace", out=copy, expect=3)
        old_id = old["slides"][0]["analysis_id"]
        assert_holds(copy / "analyses" / old_id, old)
        assert {folder.name for folder in (copy / "analyses").iterdir()} == {old_id, "new"}
        assert of_slide(all_rows(copy), "plain") == all_rows(store / "analyses" / "new")
        assert rows(copy, "samples")[1:] == rows(store / "analyses" / "new", "samples")
    assert n_writes > 15


def test_columns_of_a_newer_release_are_never_dropped(archive, store, run):
    file = store / "columns.json"
    file.write_text(file.read_text().replace('"sperm_id"', '"sperm_id", "motility"'))
    assert "Upgrade spermflow" in run(archive, expect=2).err


@pytest.mark.parametrize("frozen", sorted((ROOT / "tests" / "stores").glob("*.zip")))
def test_no_column_was_dropped_or_changed_its_type(frozen, tmp_path):
    shutil.unpack_archive(frozen, tmp_path)
    files = list(tmp_path.glob("store/tables/*/*.parquet"))
    assert len(files) >= 6
    for file in files:
        for column in pq.read_schema(file):
            assert column.type == SCHEMAS[file.parent.name].field(column.name).type
