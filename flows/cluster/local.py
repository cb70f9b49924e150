"""The Dask cluster that a run owns, and connecting to that one or to the user's."""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.servers.processes import Workspace, owned, start_module
from tasks.errors import ServiceError
from tasks.processes.quick_start import GPU_VARIABLE, start_quickly

if TYPE_CHECKING:
    from distributed import Client

_CONFIGURATION = {
    # Several of these would cost an idle worker CPU time.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.profile.enabled": False,
}
# Dask would dismiss a nanny whose worker is down 15 s after a death, even if that is a later one.
KEEP_NANNIES = {"distributed.deploy.lost-worker-timeout": "365d"}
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
    where: Workspace, environments: list[dict[str, str]]
) -> Iterator[Callable[[], AbstractContextManager["Client"]]]:
    """Start it, and yield a function that waits for the cluster and connects to it."""
    shutil.rmtree(where.folder / _SCRATCH, ignore_errors=True)
    # Workers inherit these, since libraries read them when they load. Only their GPUs differ.
    shared = {name: value for name, value in environments[0].items() if name != GPU_VARIABLE}
    order = {_ORDER_VARIABLE: json.dumps([one.get(GPU_VARIABLE) for one in environments])}
    process = start_module(__name__, where, "dask_cluster", {**os.environ, **shared, **order})

    def wait_and_connect() -> AbstractContextManager["Client"]:
        from distributed import Security

        file = where.folder / _SCRATCH / _CONNECTION
        process.wait_until(file.exists, "The Dask cluster")
        keys = json.loads(file.read_text())
        address, security = keys.pop("address"), Security(require_encryption=True, **keys)
        return connect(address, security=security, direct_to_workers=True)

    with closing(process):
        yield wait_and_connect


def _worker_options(gpu: str | None) -> dict[str, Any]:
    if gpu is None:
        return {}
    return {"env": {GPU_VARIABLE: gpu}, "resources": {"GPU": 1} if gpu else None}


def _serve(gpus: list[str | None]) -> None:
    """Start a worker for each entry."""
    import dask
    from distributed import Nanny, Scheduler, Security, SpecCluster

    dask.config.set(_CONFIGURATION | KEEP_NANNIES | {"distributed.nanny.pre-spawn-environ": {}})
    # Whoever reaches a scheduler can run code as this user, so even loopback needs a key.
    security = Security.temporary()
    shared = {"host": "127.0.0.1", "protocol": "tls://", "security": security}
    shared |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    scratch = str(Path(_SCRATCH).absolute())
    nanny = shared | {"nthreads": 1, "memory_limit": 0, "local_directory": scratch}
    cluster = SpecCluster(
        scheduler={"cls": Scheduler, "options": shared | {"port": 0, "allowed_failures": 0}},
        workers={
            n: {"cls": Nanny, "options": nanny | _worker_options(gpu)} for n, gpu in enumerate(gpus)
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
        _serve(json.loads(os.environ[_ORDER_VARIABLE]))
