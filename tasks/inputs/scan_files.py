"""Which files of a folder are whole-slide scans, and opening one wherever it lies."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from sperm_core.scans.readers import (
    ALWAYS_SCANS,
    DICOM,
    MAYBE_SCANS,
    MRXS,
    READ_FROM_DISK,
    holds_scan,
    open_scan,
)
from sperm_core.scans.scan import Scan
from tasks.inputs.file_kinds import is_image, suffix_of
from tasks.storage.copies import MOST_COPIES, copied
from tasks.storage.files import other_parts_on_s3
from tasks.storage.locations import Location, S3Path

_PHOTOGRAPH = re.compile(r"label|macro|overview|preview|thumb|barcode", re.IGNORECASE)


@contextmanager
def scan_at(file: Location) -> Iterator[Scan]:
    with ExitStack() as stack:
        if isinstance(file, S3Path) and is_fetched(file):
            file = stack.enter_context(_copy_of(file))
        yield stack.enter_context(open_scan(_source(file)))


def is_fetched(scan: Location) -> bool:
    """Tell whether a scan must be copied to this machine before any of it can be read."""
    return isinstance(scan, S3Path) and suffix_of(scan) in READ_FROM_DISK


@contextmanager
def _copy_of(file: S3Path) -> Iterator[Path]:
    """Fetch all files of a scan. The copy is not named after it."""
    suffix, parts = suffix_of(file), other_parts_on_s3(file)
    name = f"scan{suffix}"
    if not (current := file.as_file()):
        raise FileNotFoundError(2, "No such object")
    files: dict[str, S3Path | None] = {name: current}
    if suffix == MRXS:
        # That file is only a photograph of the whole glass.
        files = {name: None} | {f"scan/{part.name}": part for part in parts}
    else:
        files |= {f"{n}{suffix}": part for n, part in enumerate(parts) if part != file}
    with copied(files) as folder:
        if suffix == DICOM and len(_series_in(folder)) > 1:
            raise InputError(
                "Its folder holds several DICOM scans. On S3, give each a folder of its own."
            )
        yield folder / name


@lru_cache(maxsize=MOST_COPIES)
def _series_in(folder: Path) -> set[bytes]:
    return {series for file in folder.iterdir() if isinstance(series := _series_of(file), bytes)}


def split_off_scans(
    files: Sequence[Location], notes: list[str]
) -> tuple[list[Location], list[Location]]:
    """Give one file for each scan, and the files that are no part or photograph of any."""
    scans = [file for file in files if suffix_of(file) in ALWAYS_SCANS]
    scans += _scans_among([file for file in files if suffix_of(file) in MAYBE_SCANS], bool(scans))
    if not scans:
        return [], list(files)
    stems, others = {scan.stem for scan in scans}, sorted(set(files) - set(scans), key=str)
    photographs = [
        file
        for file in others
        if (file.stem in stems or _PHOTOGRAPH.search(file.stem)) and is_image(file)
    ]
    if photographs:
        names = listed([file.name for file in photographs])
        notes.append(f"Not read, since they seem to show a scan's label or whole glass: {names}.")
    one_each = {_series_of(scan): scan for scan in sorted(scans, key=str, reverse=True)}
    return sorted(one_each.values(), key=str), [file for file in others if file not in photographs]


def _scans_among(files: list[Location], has_scans: bool) -> list[Location]:
    """Look at the largest first, so that a folder of fields costs one header."""
    scans, damaged = [], []
    for file in sorted(files, key=_size, reverse=True):
        try:
            if holds_scan(_source(file)):
                scans.append(file)
            elif not (scans or has_scans):
                break
        except (InputError, OSError):
            damaged.append(file)
    return scans + damaged if scans or has_scans else []


def _series_of(file: Location) -> object:
    """Give what the files of one DICOM scan share. Any of them opens the whole."""
    if suffix_of(file) == DICOM:
        if isinstance(file, S3Path):
            # To tell more would take a download.
            return file.parent
        with suppress(InputError, OSError), scan_at(file) as scan:
            return scan.fingerprint()
    return file


def _size(file: Location) -> int:
    with suppress(OSError):
        return file.size if isinstance(file, S3Path) else file.stat().st_size
    return 0


def _source(file: Location) -> Path | BinaryIO:
    return file.open("rb") if isinstance(file, S3Path) else file
