"""Reading an input file, and telling whether it has changed."""

import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from tasks.storage.digests import digest_of
from tasks.storage.locations import Location, S3Path

_Place = TypeVar("_Place", Path, S3Path)


def image_stamp(file: Location) -> str:
    """Stamp a file that was just listed."""
    if isinstance(file, Path):
        return stamp(file, *_other_parts(file))
    parts = other_parts_on_s3(file)
    return digest_of(file.etag, [(part.name, part.etag) for part in parts]) if parts else file.etag


def other_parts_on_s3(file: S3Path) -> list[S3Path]:
    folder, pattern = _where_parts_lie(file)
    files = folder.entries()[1] if pattern else []
    return [part for part in files if fnmatchcase(part.name, pattern)]


def _other_parts(file: Path) -> list[Path]:
    folder, pattern = _where_parts_lie(file)
    return sorted(folder.glob(pattern)) if pattern else []


def _where_parts_lie(file: _Place) -> tuple[_Place, str]:
    """Give the folder and the pattern of the files that may hold the rest of a scan, if any."""
    if file.suffix.lower() == ".mrxs":
        return file.parent / file.stem, "*"
    return file.parent, f"*{file.suffix}" if file.suffix.lower() == ".dcm" else ""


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
