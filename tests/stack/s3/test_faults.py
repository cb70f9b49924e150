"""S3 goes down, or is shared, and the rows end up as an undisturbed run's."""

import os
import socket
import threading
from collections import Counter

import pyarrow.dataset
import pyarrow.fs
import pytest
from obstore.store import S3Store

from tasks.storage import s3 as clients
from tests.disturbances import (
    after_writing,
    meet_before_first_artifact,
    reach_s3_at,
    reading,
    run_at_once,
)
from tests.support import all_rows, write_slide


@pytest.fixture
def store(s3_url):
    return f"{s3_url}/store"


@pytest.fixture
def archive(first_run, upload, s3_url):
    return upload(first_run / "archive", f"{s3_url}/archive")


@pytest.fixture
def read_table(s3, store):
    files = pyarrow.fs.S3FileSystem(
        access_key=s3.access_key,
        secret_key=s3.secret_key,
        endpoint_override=s3.endpoint,
        region="us-east-1",
    )

    def call(name):
        table = pyarrow.dataset.dataset(f"{store[5:]}/tables/{name}", filesystem=files).to_table()
        order = [one for one in ("slide_id", "field_id", "sperm_id") if one in table.column_names]
        rows = table.to_pylist(maps_as_pydicts="strict")
        return sorted(rows, key=lambda row: [row[one] for one in order])

    return call


@pytest.fixture
def assert_undisturbed(first_run, read_table):
    def call():
        for name, rows in all_rows(first_run / "store").items():
            differing = {"slide_key": None, "analysed_at": None}
            assert [row | differing for row in read_table(name)] == rows

    return call


def test_a_run_rides_out_a_restart(s3, archive, store, run, assert_undisturbed, monkeypatch):
    restart = threading.Timer(2, s3.start)

    def crash():
        s3.kill()
        restart.start()

    after_writing(monkeypatch, "index/batches", crash)
    run(archive, out=store)
    restart.join()
    assert_undisturbed()


@pytest.mark.parametrize("last_written", ["index/batches", "tables/sperm"])
def test_a_long_outage_aborts_and_the_same_command_finishes(
    s3, archive, store, servers, where, run, assert_undisturbed, monkeypatch, last_written
):
    if last_written == "tables/sperm":
        # Otherwise a worker would write that, out of this test's reach.
        where[:] = ["--direct"]
    with monkeypatch.context() as patch:
        patch.setattr(clients, "PATIENCE_S", 0.2)
        after_writing(patch, last_written, s3.kill)
        servers.run(reach_s3_at, s3.endpoint, 0.2)
        try:
            assert "S3 does not answer" in run(f"{archive}/b", out=store, expect=1).err
        finally:
            servers.run(reach_s3_at, s3.endpoint, 60)
    s3.start()
    run(archive, out=store)
    assert_undisturbed()


def test_an_input_that_is_down_is_not_published_as_failed_fields(
    first_run, archive, servers, run, tmp_path, monkeypatch
):
    store = tmp_path / "store"
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))

        def cut_off():
            endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            servers.run(reach_s3_at, endpoint, 0.2)

        patch.setattr(clients, "PATIENCE_S", 0.2)
        after_writing(patch, "index/batches", cut_off)
        real = os.environ["AWS_ENDPOINT_URL"]
        try:
            assert "S3 does not answer" in run(f"{archive}/b", out=store, expect=1).err
        finally:
            servers.run(reach_s3_at, real, 60)
    assert not (store / "tables" / "slides").exists()
    run(archive, out=store)
    assert all_rows(store) == all_rows(first_run / "store")


@pytest.mark.parametrize("is_direct", [False, True])
def test_two_runs_at_once(where, archive, store, assert_undisturbed, monkeypatch, is_direct):
    """Only without workers can they be made to race for the same artifact."""
    meet_before_first_artifact(monkeypatch, 2)
    assert run_at_once(["--direct"] if is_direct else where, store, archive, archive) == [0, 0]
    assert_undisturbed()


def test_a_reader_is_not_disturbed_and_a_rerun_takes_few_requests(
    tmp_path, archive, upload, store, run, read_table, monkeypatch
):
    requests = Counter()

    def counted(name):
        def call(self, *arguments, **options):
            requests[name] += 1
            return getattr(S3Store, name)(self, *arguments, **options)

        return call

    def requests_of_a_rerun():
        with monkeypatch.context() as patch:
            methods = ("get", "get_range", "head", "list", "list_with_delimiter")
            patch.setattr(
                clients, "S3Store", type("S", (S3Store,), {m: counted(m) for m in methods})
            )
            patch.setattr(clients, "_client", clients._client.__wrapped__)
            requests.clear()
            assert "Nothing to compute" in run(archive, out=store).out
        return requests.total()

    monkeypatch.setattr("spermflow.console.summary._MOST_SLIDES", 1)
    run(archive, out=store)
    for_two = requests_of_a_rerun()
    for number in range(4):
        upload(write_slide(tmp_path / str(number), 4 + number), f"{archive}/more-{number}")
    with reading(read_table) as n_slides_seen:
        run(archive, out=store)
    assert n_slides_seen > {6}
    assert 0 < requests_of_a_rerun() - for_two <= 4 * 5
