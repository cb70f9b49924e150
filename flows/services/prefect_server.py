"""The Prefect server: the user's if PREFECT_API_URL is set, otherwise one that the run owns.

Prefect reads its settings from the environment when it is imported, so import it only inside
`prefect_server`.
"""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import httpx

from flows.services.owned import OwnedProcess, ServiceError, Workspace, end_with_parent

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
_CLIENT = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
}
_SERVER = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
}


@contextmanager
def prefect_server(where: Workspace) -> Iterator[Callable[[], None]]:
    """Yields at once, with a function that waits until the server answers."""
    os.environ.update(_NO_TELEMETRY | _CLIENT)
    if os.environ.get("PREFECT_API_URL"):
        yield _check_users_server
        return

    home = where.folder / "prefect"
    has_started = home / "has-started"
    if not has_started.exists():
        # A first start that was cut short leaves the database half made.
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
    # A user's other Prefect settings could point this server at their database.
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]
    password = secrets.token_urlsafe(24)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        _bypass_proxies()
        os.environ.update(_NO_TELEMETRY | _CLIENT)
        os.environ.update(
            PREFECT_HOME=str(home), PREFECT_API_URL=url, PREFECT_API_AUTH_STRING=f"run:{password}"
        )
        environment = {**os.environ, **_SERVER, "PREFECT_SERVER_API_AUTH_STRING": f"run:{password}"}
        environment["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "WARNING"
        process = OwnedProcess(__name__, where, environment, listener.fileno())

    def answers() -> bool:
        try:
            return httpx.get(f"{url}/ready", auth=("run", password), timeout=1).is_success
        except httpx.TransportError:
            return False

    def wait() -> None:
        process.wait_until(answers, "The Prefect server")
        has_started.touch()

    with closing(process):
        yield wait


def _bypass_proxies() -> None:
    for name in ("NO_PROXY", "no_proxy"):
        before = os.environ.get(name) or os.environ.get(name.swapcase())
        os.environ[name] = ",".join(filter(None, [before, "127.0.0.1"])) if before != "*" else "*"


def _check_users_server() -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flow_runs(limit=1)
    except httpx.HTTPError as error:
        raise ServiceError(
            f"The Prefect server at PREFECT_API_URL cannot be used ({type(error).__name__}). Check "
            "it and its credentials, or unset the variable to let spermflow start its own."
        ) from error


def _serve(listener: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(), log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=listener)])


if __name__ == "__main__":
    end_with_parent()
    _serve(int(sys.argv[1]))
