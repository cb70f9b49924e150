"""One real Prefect server and one real Dask cluster, shared by the tests that only need some.

Prefect reads its server's address once for a process. So these fixtures are a plugin: imported into
two `conftest.py` files, they would start a second server that no flow reports to.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def servers(cache_home):
    from flows.cluster.local import KEEP_NANNIES
    from flows.servers.prefect_server import own_server
    from flows.servers.processes import workspace
    from tasks.processes.quick_start import WORKER_ENVIRONMENT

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


@pytest.fixture
def on_workers(servers):
    """Make preprocessing call `fault` first, on every worker, also those that restart."""
    from distributed import WorkerPlugin

    def install(fault):
        class Fault(WorkerPlugin):
            def setup(self, worker):
                from tasks.stages import preprocess as stage

                self.real = real = stage.image_of
                stage.image_of = lambda work: fault(work) or real(work)

            def teardown(self, worker):
                from tasks.stages import preprocess as stage

                stage.image_of = self.real

        servers.register_plugin(Fault(), name="fault")

    yield install
    servers.wait_for_workers(2, timeout=120)
    servers.unregister_worker_plugin("fault")


@pytest.fixture
def home(servers, tmp_path):
    """A workspace's Prefect home. Copying a database is quicker than making one."""
    home = tmp_path / "cache" / "spermflow" / "workspace-1" / "prefect"
    home.mkdir(parents=True)
    with (
        closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"], "prefect.db"))) as made,
        closing(sqlite3.connect(home / "prefect.db")) as copy,
    ):
        made.backup(copy)
    (home / "has-started").touch()
    return home
