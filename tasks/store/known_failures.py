"""The failures that finished runs have reported, so that a later run can tell which are new."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic import BaseModel

from tasks.store.store import DamagedRecordError, Store

_FOLDER = "index/failures"


class _Known(BaseModel):
    digests: list[str] = []


def read_known_failures(store: Store, slide_key: str) -> set[str]:
    with suppress(DamagedRecordError):
        return set((store.load(_path(slide_key), _Known) or _Known()).digests)
    return set()


def save_known_failures(
    store: Store, failures: Mapping[str, set[str]], slide_keys_done: Collection[str]
) -> None:
    """By slide key. A failure that has passed is forgotten, and is new if it comes back."""
    for key, digests in failures.items():
        if digests != read_known_failures(store, key):
            store.save(_path(key), _Known(digests=sorted(digests)))
    for path in store.sizes(_FOLDER):
        key = path.removeprefix(f"{_FOLDER}/").removesuffix(".json")
        if key in slide_keys_done and key not in failures:
            store.delete(path)


def _path(slide_key: str) -> str:
    return f"{_FOLDER}/{slide_key}.json"
