"""Telling when a loaded weights file has changed."""

from pathlib import Path


def file_version(file: Path) -> tuple[int, int] | None:
    """Give both of its times, since on Windows a write leaves ctime alone."""
    if not file.exists():
        return None
    about = file.stat()
    return about.st_ctime_ns, about.st_mtime_ns
