"""Small records that lead from a folder, or the stamp of a file, to the slide that had it last."""

from pydantic import BaseModel

from tasks.store import layout
from tasks.store.analyses import read_known_slide
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


class Pointer(BaseModel):
    slide_key: str


def follow(store: Store, name: str, but_for: str = "") -> SlideRecord | None:
    """Find a slide by its folder or a file's stamp. Runs write these again if damaged."""
    pointer = store.load_disposable(_path(store, name), Pointer)
    is_other = pointer and pointer.slide_key != but_for
    return read_known_slide(store, pointer.slide_key)[1] if pointer and is_other else None


def point(store: Store, name: str, slide_key: str) -> None:
    if store.load_disposable(_path(store, name), Pointer) != Pointer(slide_key=slide_key):
        store.save(_path(store, name), Pointer(slide_key=slide_key))


def mark_files(store: Store, stamps: dict[str, str], slide_key: str) -> None:
    """Remember whose files these are. One pointer for each would double the store's objects."""
    for stamp in marks(stamps):
        point(store, stamp, slide_key)


def marks(stamps: dict[str, str]) -> set[str]:
    in_order = list(stamps.values())
    return {in_order[0], in_order[len(in_order) // 2], in_order[-1]}


def _path(store: Store, name: str) -> str:
    return layout.record_path(layout.FOLDER_INDEX, store.key(name))
