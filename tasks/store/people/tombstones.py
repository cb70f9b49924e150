"""What is left of a removed slide: enough to recognise it, and nothing that tells whose it was."""

from collections.abc import Iterable

from pydantic import BaseModel

from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.layout import tombstone_path
from tasks.store.store import Store


class Tombstone(BaseModel):
    """Named by the slide's key."""

    marks: list[str] = []
    """Keys of its images' digests, of all of them together, and of folders turned away since."""


def read_tombstone(store: Store, slide_key: str) -> Tombstone | None:
    return store.load(tombstone_path(slide_key), Tombstone)


def add_to_tombstone(store: Store, slide_key: str, digests: Iterable[str]) -> None:
    before = read_tombstone(store, slide_key) or Tombstone()
    marks = sorted({*before.marks, *map(store.key, digests)})
    store.save(tombstone_path(slide_key), Tombstone(marks=marks))


class Tombstones:
    """All that a store has."""

    def __init__(self, store: Store) -> None:
        self._store = store
        keys = list(store.record_keys(layout.REMOVED))
        found = overlapped(store.root, lambda key: read_tombstone(store, key), keys)
        self.by_key = {
            key: tombstone for key, tombstone in zip(keys, found, strict=True) if tombstone
        }
        self._keys = {
            mark: key for key, tombstone in self.by_key.items() for mark in tombstone.marks
        }

    def owner_of(self, digest: str) -> str | None:
        """Give the key of the removed slide that had this."""
        return self._keys.get(self._store.key(digest)) if self._keys else None
