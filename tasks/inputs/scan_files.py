"""Which files of a folder are whole-slide scans, and opening one wherever it lies."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from sperm_core.scans.readers import (
    ALWAYS_SCANS,
    CZI,
    DICOM,
    MAYBE_SCANS,
    READ_FROM_DISK,
    holds_scan,
    open_scan,
)
from sperm_core.scans.scan import Scan
from tasks.inputs.file_kinds import is_image, suffix_of
from tasks.storage.locations import Location, S3Path

_PHOTOGRAPH = re.compile(r"label|macro|overview|preview|thumb|barcode", re.IGNORECASE)
_LARGEST_CZI_FIELD_BYTES = 200_000_000
"""On S3, where a CZI's header cannot be read alone."""


@contextmanager
def scan_at(file: Location) -> Iterator[Scan]:
    if isinstance(file, S3Path) and suffix_of(file) in READ_FROM_DISK:
        raise InputError(
            f"{suffix_of(file)[1:].upper()} scans are not read from S3. Copy it to a disk, or "
            "mount the bucket."
        )
    with open_scan(_source(file)) as scan:
        yield scan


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
            if _holds_scan(file):
                scans.append(file)
            elif not (scans or has_scans):
                break
        except (InputError, OSError):
            damaged.append(file)
    return scans + damaged if scans or has_scans else []


def _holds_scan(file: Location) -> bool:
    if isinstance(file, S3Path) and suffix_of(file) == CZI:
        return file.size > _LARGEST_CZI_FIELD_BYTES
    return holds_scan(_source(file))


def _series_of(file: Location) -> object:
    """Give what the files of one DICOM scan share. Any of them opens the whole."""
    if suffix_of(file) == DICOM:
        with suppress(InputError, OSError), scan_at(file) as scan:
            return scan.fingerprint()
    return file


def _size(file: Location) -> int:
    with suppress(OSError):
        return file.size if isinstance(file, S3Path) else file.stat().st_size
    return 0


def _source(file: Location) -> Path | BinaryIO:
    return file.open("rb") if isinstance(file, S3Path) else file
