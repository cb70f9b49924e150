"""Freeing artifacts that no published result uses, without harming a run."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tasks.store.artifacts import find_artifact, manifest_path
from tasks.store.runs import read_run, run_ids
from tasks.store.slides import all_slides
from tasks.store.store import Store


def find_unused(store: Store) -> dict[str, int]:
    """Sizes, by path."""
    unused = store.sizes("artifacts") | store.sizes("staging")
    for slide in all_slides(store):
        for stage, key in slide.artifacts.items():
            if artifact := find_artifact(store, stage, key):
                unused.pop(manifest_path(stage, key), None)
                for name in artifact.sizes:
                    unused.pop(f"{artifact.folder}/{name}", None)
    return unused


def delete_unused(store: Store, on_wait: Callable[[str], None]) -> dict[str, int]:
    """Waits for live runs, and starts over if another begins."""
    deleted: dict[str, int] = {}
    while True:
        runs = run_ids(store)
        for run_id in runs:
            if read_run(store, run_id).state == "running":
                on_wait(f"Waiting for run {run_id} to end.")
            while read_run(store, run_id).state == "running":
                time.sleep(1)
        unused = find_unused(store)
        # With its manifest gone, no run takes up an artifact, so its files can go at leisure.
        manifests = [path for path in unused if path.endswith("manifest.json")]
        for paths in (manifests, [path for path in unused if not path.endswith("manifest.json")]):
            if run_ids(store) != runs:
                break
            for path in paths:
                store.delete(path)
                deleted[path] = unused[path]
        else:
            _remove_empty_folders(store, list(deleted))
            return deleted


def _remove_empty_folders(store: Store, paths: list[str]) -> None:
    if not isinstance(store.root, Path):
        return
    for path in paths:
        for folder in list((store.root / path).relative_to(store.root).parents)[:-3]:
            with suppress(OSError):
                (store.root / folder).rmdir()
