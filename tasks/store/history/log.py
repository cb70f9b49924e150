"""The log: every change to a slide, in one order for all writers. It holds keys, and no names.

Each event is a numbered file that is created only if the number is free, as in Delta Lake's log.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import Literal

from pydantic import BaseModel

from tasks.store.layout import event_path
from tasks.store.store import Store, encode

Kind = Literal[
    "published",
    "labels",
    "described",
    "verdicts",
    "reviewed",
    "signed",
    "updated",
    "renamed",
    "pruned",
    "removed",
]

_last_seen: dict[Store, int] = {}
"""Only shortens the search for the end."""


class Event(BaseModel):
    kind: Kind
    at: str
    user: str
    """Of the operating system."""
    run_id: str | None = None
    slide_key: str
    version: int
    """The number of the slide's version that it made."""


def end_of_log(store: Store) -> int:
    """Give the number of the last event, or 0. No listing is needed, since there are no gaps."""

    def is_free(number: int) -> bool:
        return store.size(event_path(number)) is None

    known, step = _last_seen.get(store, 0), 1
    if known and is_free(known):
        known = 0
    while not is_free(known + step):
        known, step = known + step, 2 * step
    _last_seen[store] = known + bisect_left(range(known + 1, known + step), True, key=is_free)
    return _last_seen[store]


def append(store: Store, event: Event, after: int) -> None:
    """Add an event, unless it is there already. Any number of writers may try for one event."""
    for path in map(event_path, count(after + 1)):
        there = store.load(path, Event)
        if there is None and store.create(path, encode(event)):
            return
        if (there or store.load(path, Event)) == event:
            return


def read_log(store: Store, after: int = 0, until: int | None = None) -> Iterator[Event]:
    numbers = range(after + 1, (end_of_log(store) if until is None else until) + 1)
    return store.load_all(map(event_path, numbers), Event)
