"""Taking turns at a slide's tables, in a store that has verdicts.

A reviewer's program reads a slide's rows, changes them and writes them back, and must not bury a
result that a run published in between. Each side writes its claim and then looks for others, so at
least one sees the other. The claim of a killed program lapses.
"""

import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import BaseModel

from tasks.store.layout import SLIDE_LOCKS
from tasks.store.people.verdicts import has_verdicts
from tasks.store.store import Store

_LAPSES_AFTER_S = 30

Outcome = TypeVar("Outcome")


class _Claim(BaseModel):
    until: float


@contextmanager
def slide_lock(store: Store, slide_key: str) -> Iterator[Callable[[], None]]:
    """Wait for the slide. Call what this yields just before writing."""
    own = f"{SLIDE_LOCKS}/{slide_key}/{secrets.token_hex(8)}.json"
    held_until = 0.0

    def claim() -> float:
        until = time.time() + _LAPSES_AFTER_S
        store.save(own, _Claim(until=until))
        return until

    def renew() -> None:
        nonlocal held_until
        if time.time() > held_until:
            raise TimeoutError("the storage was too slow to update a slide's verdicts")
        held_until = claim()

    try:
        held_until = claim()
        while _is_claimed(store, slide_key, but_for=own):
            store.delete(own)
            _wait()
            held_until = claim()
        yield renew
    finally:
        store.delete(own)


def in_turn(store: Store, slide_key: str, write: Callable[[], Outcome]) -> Outcome:
    """Call what reads a slide's verdicts and writes its tables. Without verdicts none waits."""
    if not has_verdicts(store):
        was_written = write()
        if not has_verdicts(store):
            return was_written
    with slide_lock(store, slide_key):
        return write()


def _is_claimed(store: Store, slide_key: str, but_for: str) -> bool:
    for path in set(store.records(f"{SLIDE_LOCKS}/{slide_key}")) - {but_for}:
        claim = store.load(path, _Claim)
        if claim and claim.until > time.time():
            return True
        if claim:
            store.delete(path)
    return False


def _wait() -> None:
    """Pause for a random time, so that two who stepped back together do not meet again."""
    time.sleep(random.uniform(0.02, 0.3))
