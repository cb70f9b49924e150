"""One real Prefect server and one real Dask cluster, shared by the tests that only need some."""

import json
import os
import shutil
from dataclasses import dataclass
from unittest import mock

import pytest

from spermflow.cli.main import execute
from tests.support import UM_PER_PX, write_slide


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def servers(cache_home):
    from flows.cluster.local import KEEP_NANNIES, WORKER_ENVIRONMENT
    from flows.servers.prefect_server import own_server
    from flows.servers.processes import workspace

    with mock.patch.dict(os.environ, WORKER_ENVIRONMENT, XDG_CACHE_HOME=cache_home):
        os.environ.pop("PREFECT_API_URL", None)
        with workspace() as where, own_server(where) as wait_for_server:
            import dask
            from distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=2,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False, "allowed_failures": 1},
            )
            with (
                dask.config.set(KEEP_NANNIES),
                cluster,
                Client(cluster, set_as_default=False) as client,
            ):
                wait_for_server()
                yield client


@dataclass
class Outcome:
    exit_status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        exit_status = execute([str(argument) for argument in arguments])
        return Outcome(exit_status, *capsys.readouterr())

    return call


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run(cli, servers, store):
    def call(source, *options, expect=0, um_per_px=UM_PER_PX, out=store):
        size = ["--um-per-px", um_per_px] if um_per_px else []
        cluster = "--scheduler", servers.scheduler.address
        outcome = cli("run", source, "--out", out, *size, *cluster, *options)
        assert outcome.exit_status == expect, outcome
        return outcome

    return call


@pytest.fixture
def computed(cli, store):
    """The number of slides that the last run computed, for each stage where there were any."""

    def call():
        stages = json.loads(cli("status", store, "--json").out)["stages"]
        return {stage: count["computed"] for stage, count in stages.items() if count["computed"]}

    return call


@pytest.fixture(scope="session")
def first_run(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_slide(folder / "archive" / "a", 1, 2)
    write_slide(folder / "archive" / "b", 3)
    arguments = [folder / "archive", "--out", folder / "store", "--um-per-px", UM_PER_PX]
    assert execute(["run", *map(str, arguments), "--scheduler", servers.scheduler.address]) == 0
    return folder


@pytest.fixture
def archive(first_run, tmp_path, store, run):
    """Slides `a` (two fields) and `b` (one), already analysed into `store`."""
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    run(tmp_path / "archive")
    return tmp_path / "archive"


@pytest.fixture
def on_workers(servers):
    """Make preprocessing call `fault` first, on every worker, also those that restart."""
    from distributed import WorkerPlugin

    def install(fault):
        class Fault(WorkerPlugin):
            def setup(self, worker):
                from tasks.stages import preprocess

                self.real = real = preprocess.run_field
                preprocess.run_field = lambda work: fault(work) or real(work)

            def teardown(self, worker):
                from tasks.stages import preprocess

                preprocess.run_field = self.real

        servers.register_plugin(Fault(), name="fault")

    yield install
    servers.wait_for_workers(2, timeout=120)
    servers.unregister_worker_plugin("fault")
