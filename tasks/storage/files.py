"""Reading an input file, and telling whether it has changed."""

import time
from pathlib import Path

from tasks.storage.digests import digest_of
from tasks.storage.locations import Location, S3Path


def image_stamp(file: Location) -> str:
    """Stamp a file that was just listed."""
    return file.etag if isinstance(file, S3Path) else stamp(file, *_other_parts(file))


def _other_parts(file: Path) -> list[Path]:
    """List the files that may hold the rest of a scan."""
    if file.suffix.lower() == ".mrxs":
        return sorted(file.with_suffix("").glob("*"))
    return sorted(file.parent.glob(f"*{file.suffix}")) if file.suffix.lower() == ".dcm" else []


def fetch(file: Location) -> tuple[Path | bytes, str]:
    """Give what a decoder takes, and the file's stamp from before it is decoded."""
    return file.download() if isinstance(file, S3Path) else (file, stamp(file))


def stamp(*files: Path) -> str:
    """Changes when they do. Except on Windows, ctime catches a change that sets mtime back."""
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
