"""Between the names of files and the ids of slides and fields."""

import os
import re
from pathlib import Path
from unicodedata import normalize

_NOT_IN_NAMES = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$)).', re.IGNORECASE
)


def as_text(name: str) -> str:
    """Make an id of a file's name: the same from a Mac as from Windows, even if not UTF-8."""
    if name.isascii():
        return name
    return normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def file_stem(name: str) -> str:
    """Escape, as in a URL, what a file's name cannot hold on Windows or on a share."""
    return _NOT_IN_NAMES.sub(_escaped, name)


def slide_folder(root: Path, slide_id: str) -> Path:
    """Give the folder of a slide's exports and labels. No id, not even `../x`, leaves `root`."""
    for part in slide_id.split("/"):
        name = {"": "%2F", "..": "%2E%2E"}.get(part) or re.sub(r"[. ]$", _escaped, file_stem(part))
        # Where the system allows it, people may have made the folder by the id itself.
        is_made = name != part and any(entry.name == part for entry in root.glob("*"))
        root /= part if is_made else name
    return root


def _escaped(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):02X}"
