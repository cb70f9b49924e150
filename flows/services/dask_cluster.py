"""The Dask cluster: the user's if there is an address, otherwise one that the run owns."""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from flows.services.owned import OwnedProcess, ServiceError, Workspace, end_with_parent

if TYPE_CHECKING:
    from distributed import Client

_MOST_DEFAULT_WORKERS = 8
_WORKER_BYTES = 1.5e9
_SCRATCH = "dask"
_CONNECTION = "connection.json"
_WORKERS_VARIABLE = "SPERMFLOW_CLUSTER_WORKERS"
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS")


def default_workers() -> int:
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    return max(1, min(CPU_COUNT, int(MEMORY_LIMIT / _WORKER_BYTES), _MOST_DEFAULT_WORKERS))


@contextmanager
def dask_cluster(
    where: Workspace, n_workers: int, address: str | None
) -> Iterator[Callable[[], "Client"]]:
    """Yields at once, with a function that waits for the cluster and gives a client."""
    from distributed import Client, Security

    with ExitStack() as stack:
        if address is None:
            shutil.rmtree(where.folder / _SCRATCH, ignore_errors=True)
            environment = {**os.environ, _WORKERS_VARIABLE: str(n_workers)}
            environment |= {f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD}
            environment["OPENCV_FOR_THREADS_NUM"] = "1"
            process = stack.enter_context(closing(OwnedProcess(__name__, where, environment)))

        def connect() -> Client:
            target, security = address, None
            if address is None:
                file = where.folder / _SCRATCH / _CONNECTION
                process.wait_until(file.exists, "The Dask cluster")
                keys = json.loads(file.read_text())
                target, security = keys.pop("address"), Security(require_encryption=True, **keys)
            try:
                client = Client(target, security=security, set_as_default=False)
            except (OSError, ValueError) as error:
                raise ServiceError(f"No Dask scheduler answers at {target}.") from error
            stack.callback(client.close, timeout=2)
            return client

        yield connect


def _serve(n_workers: int) -> None:
    import dask
    from distributed import LocalCluster, Security

    dask.config.set(
        {
            "distributed.scheduler.allowed-failures": 1,
            "distributed.worker.profile.enabled": False,
            # Dask's default gives memory back so eagerly that the network runs slower.
            "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
            "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
        }
    )
    # Whoever reaches a scheduler can run code as this user, so even loopback needs a key.
    security = Security.temporary()
    cluster = LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        security=security,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(Path(_SCRATCH).absolute()),
    )
    names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
    keys = {name: getattr(security, name) for name in names}
    partial = Path(_SCRATCH, "partial")
    partial.write_text(json.dumps({"address": cluster.scheduler_address, **keys}))
    partial.replace(Path(_SCRATCH, _CONNECTION))
    threading.Event().wait()


if __name__ == "__main__":
    end_with_parent()
    _serve(int(os.environ[_WORKERS_VARIABLE]))
