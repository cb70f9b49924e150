"""People's labels. They are kept for good, and apply to their image until they are dropped."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Sperm
from sperm_core.formats.labels import PackedSperm
from tasks.storage.digests import digest_of
from tasks.store import layout
from tasks.store.layout import corrections_path, masks_path
from tasks.store.store import Store


class Correction(BaseModel):
    field_id: str
    image: str
    """The digest of the image that they were drawn on."""
    masks: str
    """The key under which they are kept."""
    is_edited: bool
    """False for an untouched export of an earlier correction."""
    warnings: list[str] = []
    sperm_ids: list[int] = []
    """Of the masks, in their order. Without any they count from 1."""
    last_id: int = 0
    """The highest that the image's sperm have had so far."""


class Corrections(BaseModel):
    """Of one slide."""

    current: dict[str, Correction] = {}
    """By the image's digest."""
    earlier: list[Correction] = []


class _Masks(BaseModel):
    sperm: list[PackedSperm]


def keep_masks(store: Store, sperm: list[Sperm]) -> str:
    masks = _Masks(sperm=[PackedSperm.of(cell) for cell in sperm])
    key = digest_of(masks.model_dump())
    store.save(masks_path(key), masks)
    return key


def kept_masks(store: Store, key: str, sperm_ids: Sequence[int] = ()) -> list[Sperm]:
    """Read masks. If they are given ids, they come in the order of those."""
    try:
        masks = store.load(masks_path(key), _Masks)
    except InputError:
        masks = None
    if masks is None:
        # Not an InputError, which would be cached: importing them again must be enough.
        raise FileNotFoundError("its labels are gone from the store. Give --labels again")
    sperm = [cell.unpack() for cell in masks.sperm]
    if not sperm_ids:
        return sperm
    by_id = dict(zip(sperm_ids, sperm, strict=True))
    return [replace(by_id[sperm_id], sperm_id=sperm_id) for sperm_id in sorted(by_id)]


def masks_in_use(store: Store, but_for: str = "") -> set[str]:
    """Give the keys of all slides' masks, also of those in their history."""
    paths = (
        path for path in store.records(layout.CORRECTIONS) if path != corrections_path(but_for)
    )
    return {
        correction.masks
        for slide in store.load_all(paths, Corrections)
        for correction in (*slide.current.values(), *slide.earlier)
    }


def read_corrections(store: Store, slide_key: str) -> Corrections:
    return store.load(corrections_path(slide_key), Corrections) or Corrections()


def save_corrections(store: Store, slide_key: str, current: dict[str, Correction]) -> None:
    """Save these as current. What no longer applies moves to the history."""
    before = read_corrections(store, slide_key)
    if before.current != current:
        retired = [
            correction
            for digest, correction in before.current.items()
            if current.get(digest) != correction
        ]
        after = Corrections(current=current, earlier=before.earlier + retired)
        store.save(corrections_path(slide_key), after)
