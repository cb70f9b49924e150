"""One process of a Dask cluster, as a run knows it. For use on the client's event loop."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, Literal

from distributed import Client, KilledWorker

Role = Literal["segment", "other"]
ROLES: tuple[Role, ...] = ("segment", "other")


class WorkerLostError(Exception):
    """It died or left before it answered."""


@dataclass(eq=False, repr=False)
class Worker:
    client: Client
    address: str
    n_threads: int
    n_gpus: float
    last_running: float
    """When it was last seen neither paused nor closing."""
    is_running: bool = True
    verdicts: dict[Role, bool | None] = field(default_factory=dict)
    """Whether it may take a role. None while it is being checked."""
    n_calls: int = 0
    is_reserved: bool = False
    gone: asyncio.Future[None] = field(default_factory=asyncio.Future)

    @property
    def has_room(self) -> bool:
        """One call more than it has threads, so that it never waits for the next."""
        is_busy = self.is_reserved or None in self.verdicts.values()
        return self.is_running and not is_busy and self.n_calls <= self.n_threads

    async def call(self, name: str, role: Role, function: Callable[..., Any], *args: Any) -> Any:
        """`name` is shown by Dask, so it holds keys only."""
        if self.client.status != "running":
            self.is_running = False
            raise WorkerLostError
        future = self.client.submit(
            function,
            *args,
            key=f"{name}-{secrets.token_hex(8)}",
            workers=[self.address],
            resources={"GPU": min(1, self.n_gpus)} if role == "segment" and self.n_gpus else None,
        )
        result = asyncio.ensure_future(future)
        try:
            await asyncio.wait([result, self.gone], return_when=asyncio.FIRST_COMPLETED)
            if not result.done() or result.cancelled():
                raise WorkerLostError
            return result.result()
        except (KilledWorker, CancelledError) as error:
            self.is_running = False
            raise WorkerLostError from error
        finally:
            result.cancel()
            future.release()
