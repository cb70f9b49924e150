"""The Dask cluster that a run starts for itself."""

import os
import signal
import time

from flows.cluster.local import own_cluster
from flows.servers.processes import Workspace, locked
from tasks.processes.quick_start import GPU_VARIABLE, WORKER_ENVIRONMENT


def test_a_worker_comes_back_however_long_that_takes(tmp_path, monkeypatch):
    # Any restart is then too slow for Dask, as one on a busy machine is by default.
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "0s")
    with (
        locked(tmp_path) as where,
        own_cluster(where, [{}]) as connect,
        connect() as client,
    ):
        ((address, pid),) = client.run(os.getpid).items()
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while not client.nthreads().keys() - {address}:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert client.submit(os.getpid).result(60) != pid


def test_a_workspace_is_busy_until_the_servers_of_its_last_run_have_ended(tmp_path):
    def is_free():
        with locked(tmp_path) as where:
            return where is not None

    # Nobody holds the run's own lock, as after `kill -9`.
    with own_cluster(Workspace(tmp_path), [{}]) as connect, connect():
        assert not is_free()
    assert is_free()


def test_each_worker_gets_its_gpu_and_the_shared_variables(tmp_path):
    shared = WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": "3", "MALLOC_TRIM_THRESHOLD_": "1234567"}
    environments = [shared | {GPU_VARIABLE: gpu} for gpu in ("GPU-a", "")]
    with own_cluster(Workspace(tmp_path), environments) as connect, connect() as client:
        found = client.run(lambda names=tuple(environments[0]): {n: os.getenv(n) for n in names})
        workers = client.scheduler_info()["workers"]
    in_order = sorted(workers, key=lambda address: workers[address]["name"])
    assert [found[address] for address in in_order] == environments
    assert [workers[address]["resources"] for address in in_order] == [{"GPU": 1}, {}]
