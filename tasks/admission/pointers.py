"""The store's index: small records that lead from a folder, a file or a content to a slide."""

from pydantic import BaseModel

from tasks.store import layout
from tasks.store.analyses import read_known_slide
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


class _Pointer(BaseModel):
    slide_key: str


def folder_pointer(store: Store, name: str) -> str:
    return layout.record_path(layout.FOLDER_INDEX, store.key(name))


def read_pointer(store: Store, path: str) -> str | None:
    """Give a slide's key. Admission writes the index again, so damage is no loss."""
    pointer = store.load_disposable(path, _Pointer)
    return pointer.slide_key if pointer else None


def follow(store: Store, path: str) -> SlideRecord | None:
    key = read_pointer(store, path)
    return read_known_slide(store, key)[1] if key else None


def point(store: Store, path: str, slide_key: str) -> None:
    if read_pointer(store, path) != slide_key:
        store.save(path, _Pointer(slide_key=slide_key))
