"""Reading an input file, and telling whether it has changed."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tasks.storage.digests import digest_of
from tasks.storage.locations import Location, S3Path

_Place = TypeVar("_Place", Path, S3Path)
_DICOM = (".dcm", ".dicom", ".dic")
_MAYBE_DICOM = re.compile(r"|\.(dcm|dic|dicom|ima|img|wsi|\w{3,}\d)")
"""The standard's own names have no suffix, and the end of `slide.level0` is hardly one."""


def suffix_of(file: Location) -> str:
    """Give it in lower case. What follows the dot of `field.001` or `p. 17` is no suffix."""
    suffix = file.suffix.lower().rstrip()
    return suffix if re.fullmatch(r"\.\d?[a-z][a-z0-9]*", suffix) else ""


def image_stamp(file: Location) -> str:
    """Stamp a file that was just listed."""
    if isinstance(file, Path):
        return stamp(file, *other_parts(file))
    parts = other_parts(file)
    return digest_of(file.etag, [(part.name, part.etag) for part in parts]) if parts else file.etag


def other_parts(file: _Place) -> list[_Place]:
    """List the files that may hold the rest of a scan, if any."""
    if suffix_of(file) == ".mrxs":
        return _files_in(file.parent / file.stem)
    beside = _files_in(file.parent) if is_dicom(file) else []
    return [part for part in beside if _MAYBE_DICOM.fullmatch(suffix_of(part))]


def is_dicom(file: Location) -> bool:
    """Tell by the suffix, or else by the content."""
    if (suffix := suffix_of(file)) in _DICOM or not _MAYBE_DICOM.fullmatch(suffix):
        return suffix in _DICOM
    with suppress(OSError):
        if isinstance(file, S3Path) or file.is_file():
            with file.open("rb") as opened:
                return opened.read(132)[128:] == b"DICM"
    return False


def _files_in(folder: _Place) -> list[_Place]:
    if isinstance(folder, S3Path):
        return [*folder.entries()[1]]
    return sorted(file for file in folder.glob("*") if not file.is_dir())


def fetch(file: Location) -> tuple[Path | bytes, str]:
    """Give what a decoder takes, and the file's stamp from before it is decoded."""
    return file.download() if isinstance(file, S3Path) else (file, stamp(file))


def stamp(*files: Path) -> str:
    """Digest sizes and times. Except on Windows, ctime catches a change that sets mtime back."""
    try:
        stats = [(file.name, file.stat()) for file in files]
    except OSError:
        return "missing"
    return digest_of([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def changed_at(file: Path) -> float:
    """Give the Unix time at which it last changed here.

    A copy may take its mtime from a camera, and on Windows ctime is only when the copy began.
    """
    about = file.stat()
    return max(about.st_ctime, about.st_mtime) if about.st_mtime <= time.time() else about.st_ctime
