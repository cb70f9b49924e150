"""A format 1 store on S3 is upgraded, though every attempt but the last is killed."""

import json
import shutil
from functools import partial
from itertools import count

import pytest

import spermflow
from tasks.publishing.upgrade import ready_to_write
from tasks.store.store import create_store, open_store
from tasks.store.tables import TABLES
from tests.conftest import ROOT
from tests.disturbances import killed_after
from tests.stack.s3.test_verbs import download
from tests.support import rows
from tests.tasks.history.test_log import assert_one_order
from tests.tasks.history.test_migration import assert_migrated, unpack
from tests.tasks.publishing.test_upgrade import assert_holds


@pytest.fixture
def where():
    return ["--direct"]


def test_a_used_store_of_format_2_is_migrated_through_kills(s3, s3_url, upload, tmp_path):
    old = unpack(tmp_path)
    store = upload(tmp_path / "store", f"{s3_url}/store")
    for n_writes in count(step=40):
        if not killed_after(n_writes, partial(ready_to_write, open_store(store))):
            break
    assert n_writes > 80
    assert_migrated(download(s3, store, tmp_path / "copy" / "store"), old)


def test_three_writers_keep_one_order(s3_url):
    assert_one_order(create_store(s3_url))


def test_an_upgrade_on_s3(s3, s3_url, upload, run, cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stores" / "format-1.zip", tmp_path)
    old = {table: rows(tmp_path / "store", table) for table in TABLES}
    old_id, store = old["slides"][0]["analysis_id"], upload(tmp_path / "store", f"{s3_url}/store")
    for n_writes in count():
        if not killed_after(n_writes, partial(ready_to_write, open_store(store))):
            break
        results = spermflow.open(store)
        assert (len(results.sperm), len(results.samples), len(results.problems)) == (5, 2, 1)
    assert n_writes > 12

    archive = tmp_path / "archive"
    assert "Passed over 1 slide" in run(archive, "--replace", out=store, expect=3).out
    copy = download(s3, store, tmp_path / "copy")
    assert_holds(copy / "analyses" / old_id, old)
    assert [row["sample_id"] for row in rows(copy, "samples")] == ["corrected", "plain"]
    assert rows(copy, "sperm")[0]["mask_source"] == "labels"
    found = json.loads(cli("compare", store, old_id, "current", "--json").out)
    assert (found["n_slides"], found["n_sperm_matched"]) == (2, 5)

    run(archive, "--analysis", "trial", "--set", "grade.min_sperm=1", out=store, expect=3)
    assert cli("analyses", store, "--make-current", "trial").exit_status == 0
    assert cli("prune", store, "--slide", "plain", "--yes").exit_status == 0
    assert cli("prune", store, "--analysis", old_id, "--yes").exit_status == 0
    listed = json.loads(cli("analyses", store, "--json").out)
    assert [entry["n_slides"] for entry in listed] == [1, 1, 1]
    assert old_id not in [entry["name"] for entry in listed]
    assert spermflow.open(store, "trial").problems.empty
