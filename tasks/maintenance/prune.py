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

from tasks.storage.fingerprints import Fingerprints
from tasks.store import layout
from tasks.store.leases import Say, without_runs
from tasks.store.runs import LEASE_S
from tasks.store.slides import SlideRecord, all_slides
from tasks.store.store import Store

Sized = tuple[str, int]
"""An object's path and size."""
_DELETED_AT_ONCE = 500


@dataclass
class Amount:
    """By folder, such as `artifacts/segment`."""

    files: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)

    def add(self, objects: Iterable[Sized]) -> "Amount":
        for path, size in objects:
            top, *below = path.split("/")
            folder = f"{top}/{below[0]}" if top == layout.ARTIFACTS and len(below) > 1 else top
            self.files[folder] += 1
            self.sizes[folder] += size
        return self


def find_unused(store: Store) -> Amount:
    return Amount().add(unused_objects(store, all_slides(store)))


def delete_unused(store: Store, on_wait: Say) -> Amount:
    with without_runs(store, on_wait) as check:
        return delete_objects(store, unused_objects(store, all_slides(store)), check)


def unused_objects(store: Store, slides: Iterable[SlideRecord]) -> Iterator[Sized]:
    """List what these slides' results do not use, and what killed runs left half-written."""
    artifacts = (artifact for slide in slides for artifact in slide.artifacts.values())
    used = Fingerprints(path for artifact in artifacts for path, _ in artifact.objects)
    unused = (sized for sized in store.walk(layout.ARTIFACTS) if sized[0] not in used)
    return chain(unused, store.walk(layout.STAGING), _half_written(store))


def delete_objects(store: Store, objects: Iterable[Sized], check: Callable[[], None]) -> Amount:
    amount, waiting = Amount(), iter(objects)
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
    """On a disk the storage library writes `name#1` and renames it, and never lists such files."""
    for top in layout.FOLDERS if isinstance(store.root, Path) else ():
        for folder, _, names in os.walk(f"{store.root}/{top}"):
            for file in (Path(folder, name) for name in names if re.search(r"#\d+$", name)):
                with suppress(FileNotFoundError):
                    if (status := file.stat()).st_mtime < time.time() - LEASE_S:
                        yield str(file.relative_to(str(store.root))), status.st_size
