"""Freeing artifacts that no published result uses, without harming a run."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from tasks.stages import untangle
from tasks.storage.fingerprints import Fingerprints
from tasks.store import layout
from tasks.store.analyses import all_analyses, is_history
from tasks.store.history.versions import History, pending_versions
from tasks.store.leases import Say, without_runs
from tasks.store.runs import LEASE_S
from tasks.store.slides import all_slides
from tasks.store.store import Store

Sized = tuple[str, int]
"""An object's path and size."""
_DELETED_AT_ONCE = 500
_DELETED_FOR_ROOM = 10


@dataclass
class Amount:
    """By folder, such as `artifacts/segment`."""

    files: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)

    def add(self, objects: Iterable[Sized]) -> "Amount":
        for path, size in objects:
            top, *below = path.split("/")
            is_split = top in (layout.ARTIFACTS, layout.ANALYSES) and len(below) > 1
            folder = f"{top}/{below[0]}" if is_split else top
            self.files[folder] += 1
            self.sizes[folder] += size
        return self


def find_unused(store: Store) -> Amount:
    return Amount().add(unused_objects(store, all_analyses(store)))


def delete_unused(store: Store, on_wait: Say) -> Amount:
    freed = Amount()

    def make_room() -> bool:
        """Delete a little. No run can be starting: it would have to write first, as we do."""
        some = list(islice(unused_objects(store, all_analyses(store)), _DELETED_FOR_ROOM))
        freed.add(some)
        return bool(delete_objects(store, some, lambda: None).files)

    with without_runs(store, on_wait, make_room) as check:
        return delete_objects(store, unused_objects(store, all_analyses(store)), check, freed)


def unused_objects(store: Store, analyses: list[Store], but_for: str = "") -> Iterator[Sized]:
    """List what these analyses do not use, but for one slide, and what killed runs left.

    History keeps only its masks, which its report and its exports show.
    """
    slides = ((shown, slide) for shown in analyses for slide in all_slides(shown))
    unwritten = (
        (shown, slide)
        for history in (History(store, key) for key, _ in pending_versions(store))
        for shown in analyses
        if (slide := history.shown(shown.analysis))
    )
    artifacts = (
        artifact
        for shown, slide in chain(slides, unwritten)
        if slide.slide_id != but_for
        for artifact in slide.artifacts.values()
        if artifact.stage == untangle.NAME or not is_history(shown)
    )
    used = Fingerprints(path for artifact in artifacts for path, _ in artifact.objects)
    unused = (sized for sized in store.walk(layout.ARTIFACTS) if sized[0] not in used)
    return chain(unused, store.walk(layout.STAGING), _half_written(store))


def delete_objects(
    store: Store, objects: Iterable[Sized], check: Callable[[], None], amount: Amount | None = None
) -> Amount:
    amount, waiting = amount or Amount(), iter(objects)
    while batch := list(islice(waiting, _DELETED_AT_ONCE)):
        check()
        if isinstance(store.root, Path):
            for path, _ in batch:
                _delete_file(store.root, path)
        else:
            store.objects.delete([path for path, _ in batch])
        amount.add(batch)
    return amount


def _delete_file(root: Path, path: str) -> None:
    (root / path).unlink(missing_ok=True)
    # Readers expect the tables' folders to stay.
    if path.startswith((f"{layout.ARTIFACTS}/", f"{layout.REPORT}/")):
        with suppress(OSError):
            for folder in list(Path(path).parents)[:-2]:
                (root / folder).rmdir()


def _half_written(store: Store) -> Iterator[Sized]:
    """Find what killed writers left on a disk. Listings leave out such a `name#1`."""
    for top in layout.FOLDERS if isinstance(store.root, Path) else ():
        for folder, _, names in os.walk(f"{store.root}/{top}"):
            for file in (Path(folder, name) for name in names if re.search(r"#\d+$", name)):
                with suppress(FileNotFoundError):
                    if (status := file.stat()).st_mtime < time.time() - LEASE_S:
                        yield file.relative_to(str(store.root)).as_posix(), status.st_size
