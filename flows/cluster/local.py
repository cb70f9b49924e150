"""The Dask cluster that a run owns, and connecting to that one or to the user's."""

import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.servers.processes import Workspace, owned, start_module
from sperm_core.engines.driver import usable_gpus
from sperm_core.engines.parts.spec import PARTS
from sperm_core.engines.settings import SegmentSettings
from sperm_core.engines.spec import Needs
from tasks.errors import ServiceError
from tasks.processes.quick_start import THREAD_VARIABLES, WORKER_ENVIRONMENT, start_quickly

if TYPE_CHECKING:
    from distributed import Client

_QUIET_WHEN_IDLE = {
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.profile.enabled": False,
}
# Dask would dismiss a nanny whose worker is down 15 s after a death, even if that is a later one.
KEEP_NANNIES = {"distributed.deploy.lost-worker-timeout": "365d"}
_MOST_BYTES = 8e9
"""For a local run, or for each of its GPUs, unless the user asks for more workers."""
_GPU_WORKER_BYTES = 2.5e9
_BYTES_BESIDE_WORKERS = 1e9
_SCRATCH = "dask"
_CONNECTION = "connection.json"
_ORDER_VARIABLE = "SPERMFLOW_CLUSTER"


@contextmanager
def connect(address: str, **options: Any) -> Iterator["Client"]:
    """Connect. For a tls:// address, Dask takes the certificates from its own configuration."""
    from distributed import Client

    try:
        client = Client(address, set_as_default=False, **options)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ServiceError(
            f"No Dask scheduler answers at {address} ({type(error).__name__}). Check the address, "
            "and for TLS the DASK_DISTRIBUTED__COMM__TLS__* variables."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=2)


@contextmanager
def own_cluster(
    where: Workspace, needs: Needs, n_workers: int | None, device: str
) -> Iterator[Callable[[], AbstractContextManager["Client"]]]:
    """Start it, and yield a function that waits for the cluster and connects to it."""
    shutil.rmtree(where.folder / _SCRATCH, ignore_errors=True)
    order = {_ORDER_VARIABLE: json.dumps([asdict(needs), n_workers, device])}
    process = start_module(
        __name__, where, "dask_cluster", {**os.environ, **WORKER_ENVIRONMENT, **order}
    )

    def wait_and_connect() -> AbstractContextManager["Client"]:
        from distributed import Security

        file = where.folder / _SCRATCH / _CONNECTION
        process.wait_until(file.exists, "The Dask cluster")
        keys = json.loads(file.read_text())
        address, security = keys.pop("address"), Security(require_encryption=True, **keys)
        return connect(address, security=security, direct_to_workers=True)

    with closing(process):
        yield wait_and_connect


def worker_options(
    needs: Needs, n_workers: int | None, gpus: list[str], n_cores: int, memory_bytes: float
) -> list[dict[str, Any]]:
    """List each worker's options. With GPUs, only one worker for each GPU holds the model."""
    if gpus:
        # Without a model, a worker needs no more than the lightest engine does.
        needs = PARTS.needs(SegmentSettings())
        n_workers = n_workers or _default_workers(needs, n_cores, memory_bytes, len(gpus))
        return [{"env": {"CUDA_VISIBLE_DEVICES": ""}}] * n_workers + [
            {"env": {"CUDA_VISIBLE_DEVICES": gpu}, "resources": {"GPU": 1}} for gpu in gpus
        ]
    n_workers = n_workers or _default_workers(needs, n_cores, memory_bytes)
    n_threads = max(1, n_cores // n_workers) if needs.gains_from_threads else 1
    return [{"env": dict.fromkeys(THREAD_VARIABLES, str(n_threads))}] * n_workers


def _default_workers(needs: Needs, n_cores: int, memory_bytes: float, n_gpus: int = 0) -> int:
    room = min(memory_bytes, _MOST_BYTES * max(1, n_gpus))
    room -= _BYTES_BESIDE_WORKERS + n_gpus * _GPU_WORKER_BYTES
    return max(1, min(n_cores, int(room / needs.worker_bytes)))


def _visible_gpus() -> list[str]:
    return [gpu.uuid for gpu in usable_gpus()]


def _fork_workers(environment: dict[str, str]) -> None:
    """Have one process import all that workers need, and make them as copies of itself."""
    from multiprocessing import forkserver, util

    import dask

    def end(*_: object) -> None:
        # It holds the socket on which copies are ordered.
        shutil.rmtree(util.get_temp_dir(), ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    os.environ.update(environment)
    forkserver.set_forkserver_preload(["flows.cluster.template"])
    forkserver.ensure_running()
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})


def _serve(needs: dict[str, Any], n_workers: int | None, device: str) -> None:
    import dask
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, Security, SpecCluster
    from distributed.system import MEMORY_LIMIT

    gpus = [] if device == "cpu" else _visible_gpus()
    workers = worker_options(Needs(**needs), n_workers, gpus, CPU_COUNT, MEMORY_LIMIT)
    # Libraries read their thread counts when they load, before a worker sets its own variables.
    before_start = WORKER_ENVIRONMENT | ({} if gpus else workers[0]["env"])
    dask.config.set(_QUIET_WHEN_IDLE | KEEP_NANNIES)
    dask.config.set({"distributed.nanny.pre-spawn-environ": before_start})
    if sys.platform == "linux":
        _fork_workers(before_start)
    # Whoever reaches a scheduler can run code as this user, so even loopback needs a key.
    security = Security.temporary()
    shared = {"host": "127.0.0.1", "protocol": "tls://", "security": security}
    shared |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    scratch = str(Path(_SCRATCH).absolute())
    nanny = shared | {"nthreads": 1, "memory_limit": 0, "local_directory": scratch}
    cluster = SpecCluster(
        scheduler={"cls": Scheduler, "options": shared | {"port": 0, "allowed_failures": 0}},
        workers={
            n: {"cls": Nanny, "options": nanny | options} for n, options in enumerate(workers)
        },
        security=security,
    )
    names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
    keys = {name: getattr(security, name) for name in names}
    partial = Path(_SCRATCH, "partial")
    partial.write_text(json.dumps({"address": cluster.scheduler_address, **keys}))
    partial.replace(Path(_SCRATCH, _CONNECTION))
    threading.Event().wait()


# Each worker imports this module again, under the second name.
if __name__ in ("__main__", "__mp_main__"):
    start_quickly()
if __name__ == "__main__":
    with owned():
        _serve(*json.loads(os.environ[_ORDER_VARIABLE]))
