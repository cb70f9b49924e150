"""Numbering a corrected field's sperm, so that each keeps the `sperm_id` that notes refer to."""

from contextlib import suppress

import numpy as np

from sperm_core.base.sperm import HEAD, Part, Sperm, numbered
from sperm_core.geometry.pose import pixels_of
from sperm_core.metrics.pairing import pair_heads
from tasks.stages import untangle
from tasks.store.artifacts import is_whole
from tasks.store.people.corrections import Correction, Corrections, kept_masks
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


def with_sperm_ids(
    store: Store, merged: dict[str, Correction], before: Corrections, slide: SlideRecord | None
) -> dict[str, Correction]:
    """Give ids to the corrections that are new. A deleted sperm's id is never given to another."""
    corrections = dict(merged)
    for image, new in merged.items():
        old = before.current.get(image)
        if slide is None or (old and old.masks == new.masks):
            continue
        # Labels that are gone from the store fail their field later, with the remedy.
        with suppress(FileNotFoundError):
            earlier = (
                kept_masks(store, old.masks, old.sperm_ids)
                if old
                else _published(store, slide, image)
            )
            history = (*before.earlier, *before.current.values())
            used = [correction.last_id for correction in history if correction.image == image]
            last = max([0, *used, *(sperm_id for sperm_id, _ in numbered(earlier))])
            ids = _carried_over(earlier, kept_masks(store, new.masks), last, slide.um_per_px)
            corrections[image] = new.model_copy(
                update={"sperm_ids": ids, "last_id": max([last, *ids])}
            )
    return corrections


def _published(store: Store, slide: SlideRecord, image: str) -> list[Sperm]:
    artifact = slide.artifacts[untangle.NAME]
    for field in slide.fields:
        is_it = field.digest == image and not field.failure
        if is_it and field.index is not None and is_whole(store, artifact):
            return untangle.read_masks(store, artifact, field.index)[0]
    return []


def _carried_over(earlier: list[Sperm], now: list[Sperm], last: int, um_per_px: float) -> list[int]:
    old_ids = [sperm_id for sperm_id, _ in numbered(earlier)]
    kept = {
        new: old_ids[old] for old, new in pair_heads(_centres(earlier), _centres(now), um_per_px)
    }
    unused = iter(range(last + 1, last + 1 + len(now)))
    return [kept.get(position) or next(unused) for position in range(len(now))]


def _centres(sperm: list[Sperm]) -> np.ndarray:
    """Find each head's centre, or the mask's if it has no head."""
    parts = (pixels_of(cell, *(HEAD if cell.mask(*HEAD).any() else Part)) for cell in sperm)
    return np.array([pixels.mean(axis=0) for pixels in parts])
