"""The stack without containers, on Linux: `python -m infra.local FOLDER`."""

import fcntl
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
from cyclopts import App, Parameter, validators

from infra.from_compose import CONTAINER_PORTS, Compose
from infra.s3 import S3
from infra.service import HERE, LOOPBACK, Service, free_ports, make_secrets
from tasks.errors import ServiceError

_N_PORTS = len(CONTAINER_PORTS) - 1 + S3.N_PORTS
_RESTART_AFTER_S = 2
_LAST_TO_STOP = ("postgres", "s3", "prefect-server")


def serve(
    folder: Path,
    /,
    *,
    cpu_workers: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 2,
    gpus: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_000))] = 4200,
) -> None:
    """Run the production stack on loopback until Ctrl-C. A server that exits is started again.

    Parameters
    ----------
    folder
        For the secrets, the data and the logs. A later start goes on with them.
    cpu_workers
        Dask workers without a GPU.
    gpus
        Each gets a Dask worker.
    port
        Prefect's port. The stack also takes the ten after it. 0 picks free ones.
    """
    folder = folder.absolute()
    with _claimed(folder):
        port = port or free_ports(_N_PORTS)
        _check_free(range(port, port + _N_PORTS))
        secrets = make_secrets(folder / "secrets")
        compose = Compose(folder, port, secrets | {"CPU_WORKERS": str(cpu_workers)})
        services = _services(compose, gpus)
        try:
            _start(services)
            _announce(compose)
            _keep_running(services)
        finally:
            _stop(services)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    is_root = os.geteuid() == 0
    for parent in folder.parents if is_root else ():
        if parent.exists() and not parent.stat().st_mode & 0o001:
            raise ServiceError(
                f"PostgreSQL runs as the user postgres, who may not enter {parent}. Give a folder "
                "elsewhere, such as /var/lib/spermflow."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "lock").exists() and any(folder.iterdir()):
            raise ServiceError(f"{folder} holds other files. Give a new or empty folder.")
        lock = (folder / "lock").open("w")
        folder.chmod(0o711 if is_root else 0o700)
    except OSError as error:
        raise ServiceError(f"Cannot write {folder}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ServiceError(f"A stack is already running in {folder}.") from error
        yield


def _check_free(ports: range) -> None:
    for port in ports:
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError as error:
            raise ServiceError(f"Cannot listen on port {port}. Give another --port.") from error


def _services(compose: Compose, gpus: int) -> list[Service]:
    """List the services in the order in which they can start."""
    # The user's own Prefect, Dask and AWS settings must not send the stack elsewhere.
    foreign = ("PREFECT_", "DASK_", "AWS_", "PG")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
    inherited["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    direct = ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK]))
    inherited |= {"no_proxy": direct, "NO_PROXY": direct}

    def service(name: str, is_ready: Callable[[], bool] = lambda: True, gpu: str = "") -> Service:
        home = compose.folder / f"{name}-{gpu}".rstrip("-")
        own = {
            "PREFECT_HOME": str(home),
            "PGPORT": str(compose.port("postgres")),
            "CUDA_VISIBLE_DEVICES": gpu,
        }
        command = [str(HERE / "postgres.sh")] if name == "postgres" else compose.command(name)
        environment = inherited | own | compose.environment(name)
        return Service(home.name, home, command, environment, is_ready)

    def listening(name: str) -> Service:
        return service(name, partial(_listens, compose.port(name)))

    return [
        listening("postgres"),
        service("prefect-server", partial(_prefect_is_ready, compose.port("prefect-server"))),
        S3(compose.folder, compose.port("s3"), compose.variables),
        listening("dask-scheduler"),
        service("cpu-worker"),
        *(service("gpu-worker", gpu=str(gpu)) for gpu in range(gpus)),
        service("prefect-worker"),
    ]


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False


def _prefect_is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{LOOPBACK}:{port}/api/ready", trust_env=False).is_success
    return False


def _start(services: list[Service]) -> None:
    # SeaweedFS sits out its first 15 s, which may as well pass meanwhile.
    next(service for service in services if service.name == "s3").launch()
    for service in services:
        print(f"Starting {service.name}", flush=True)
        service.start()


def _announce(compose: Compose) -> None:
    file = compose.folder / "client.env"
    file.touch(mode=0o600)
    variables = compose.environment("prefect-worker").items()
    file.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables))
    print(
        f"Ready. Prefect is at http://{LOOPBACK}:{compose.port('prefect-server')}; sign in with "
        f"PREFECT_API_AUTH_STRING.\nIn another shell: . {shlex.quote(str(file))}",
        flush=True,
    )


def _keep_running(services: list[Service]) -> None:
    while True:
        time.sleep(_RESTART_AFTER_S)
        for service in services:
            if not service.is_running:
                print(f"{service.name} exited, and starts again. See {service.log}.", flush=True)
                service.launch()


def _stop(services: list[Service]) -> None:
    """Stop the workers first, so that they can still say that they went."""
    with ThreadPoolExecutor(len(services)) as threads:
        for group in (
            [service for service in services if service.name not in _LAST_TO_STOP],
            services,
        ):
            list(threads.map(lambda service: service.stop(), group))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    app = App(name="python -m infra.local", version_flags=(), suppress_keyboard_interrupt=False)
    app.default(serve)
    try:
        app()
    except KeyboardInterrupt:
        print("Stopped.")
    except ServiceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
