"""Between the names of files and the ids of slides and fields."""

import os
from pathlib import Path
from unicodedata import normalize


def as_text(name: str) -> str:
    """Make an id of a file's name: the same from a Mac as from Windows, even if not UTF-8."""
    if name.isascii():
        return name
    return normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def slide_folder(root: Path, slide_id: str) -> Path:
    """Give the folder of a slide's exports and labels. No id, not even `../x`, leaves `root`."""
    escaped = {"": "%2F", ".": "%2E", "..": "%2E%2E"}
    parts = slide_id.replace("\0", "%00").split("/")
    return root.joinpath(*(escaped.get(part, part) for part in parts))
