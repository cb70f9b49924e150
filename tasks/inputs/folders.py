"""Listing the folders of an input, on a file system or on S3."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from sperm_core.formats.parsing import RECEIPTS_FILE
from tasks.inputs.file_kinds import is_clutter
from tasks.storage.locations import Location, S3Path
from tasks.storage.threads import overlapped
from tasks.store.layout import MARKER

_File = TypeVar("_File", Path, S3Path)
Entries = tuple[list[S3Path], list[S3Path]]
Listed = tuple[Location, Sequence[Location] | OSError]
# Our own output holds pictures too.
_OUR_OWN = frozenset({MARKER, RECEIPTS_FILE})
COPIES_MARKER = ".spermflow-copies"
"""In a folder where an export has put a copy of each field's image beside its label file."""


def walk(root: Location) -> Iterator[Listed]:
    """Give each folder once, in order, with its files that are not clutter.

    A folder that is one image, such as `scan.zarr`, counts as a file.
    """
    return _walk_s3([root]) if isinstance(root, S3Path) else walk_disk(root, root, set())


def walk_disk(
    root: Path, start: Path, seen: set[str]
) -> Iterator[tuple[Path, list[Path] | OSError]]:
    """Walk what is not `seen` by its real path. A folder's own name wins over a link to it."""
    waiting = deque([(str(start), os.path.realpath(start))])
    while waiting:
        folder, real = waiting.pop()
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            yield Path(folder), error
            continue
        if any(entry.name in _OUR_OWN for entry in entries):
            continue
        files, folders, links = [], [], []
        for entry in (entry for entry in entries if not is_clutter(entry.name)):
            if entry.name.lower().endswith(".zarr"):
                files.append(Path(entry))
            elif entry.is_dir(follow_symlinks=False):
                folders.append((entry.path, os.path.join(real, entry.name)))  # noqa: PTH118
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 (it never raises)
                links.append((entry.path, os.path.realpath(entry)))
            else:
                files.append(Path(entry))
        is_export = folder != str(root) and any(entry.name == COPIES_MARKER for entry in entries)
        yield Path(folder), _without_copies(files) if is_export else files
        waiting.extendleft(links)
        waiting.extend(reversed(folders))


def _walk_s3(folders: list[S3Path]) -> Iterator[Listed]:
    listings = overlapped(folders[0], S3Path.entries, folders) if folders else iter(())
    for folder, entries in zip(folders, listings, strict=True):
        names = {file.name for file in entries[1]}
        if not names & _OUR_OWN:
            below, files = ([e for e in kind if not is_clutter(e.name)] for kind in entries)
            images = [entry for entry in below if entry.name.lower().endswith(".zarr")]
            yield folder, _without_copies(files) if COPIES_MARKER in names else files + images
            yield from _walk_s3([entry for entry in below if entry not in images])


def _without_copies(files: Sequence[_File]) -> list[_File]:
    labelled = {file.stem for file in files if file.suffix == ".json"}
    return [file for file in files if file.stem not in labelled]


def files_on_disk(base: Path, path: str) -> set[Path]:
    """List the files that a file's name, a folder's or a pattern stands for.

    A name that exists is never a pattern, and nor is `base`.
    """
    files: set[Path] = set()
    with suppress(OSError, ValueError):
        typed = set(Path(path).parts)
        matches = (
            match
            for match in glob.iglob(path, root_dir=base, recursive=True)  # noqa: PTH207
            if not any(map(is_clutter, set(Path(match).parts) - typed))
        )
        for match in [path] if (base / path).exists() else matches:
            files |= set((base / match).iterdir() if (base / match).is_dir() else [base / match])
    return {file for file in files if not file.is_dir()}


def files_on_s3(place: S3Path, entries: Callable[[S3Path], Entries]) -> set[S3Path]:
    """Do the same on S3. `entries` lists a folder, and may remember it for a sheet's next row."""
    if files := entries(place)[1]:
        return set(files)
    if file := place.as_file():
        return {file}

    def matching(folder: S3Path, parts: list[str]) -> Iterator[S3Path]:
        if not parts:
            yield from entries(folder)[1]
            return
        part, *rest = parts
        if rest and not glob.has_magic(part):
            yield from matching(folder / part, rest)
            return
        below, files = entries(folder)
        if part == "**":
            yield from matching(folder, rest)
        elif not rest:
            yield from (file for file in files if fnmatchcase(file.name, part))
        for subfolder in below:
            if not is_clutter(subfolder.name) and (
                subfolder.name == part or fnmatchcase(subfolder.name, part)
            ):
                yield from matching(subfolder, parts if part == "**" else rest)

    return set(matching(S3Path(place.bucket, ""), place.key.split("/")))
