"""Which files and folders of an input are images, which are parts of one, and which are clutter."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from sperm_core.formats.images import IMAGE_SUFFIXES, MICROSCOPE_SUFFIXES, SAVE_AS, read_header
from tasks.storage.files import suffix_of
from tasks.storage.locations import Location

_MICROSCOPES = ".zvi .lsm .lif .lof .xlef .vsi .oib .oif .oir .ims .stk .dv .ipl .zarr"
_SCANNERS = ".vms .vmu .scn .bif .qptiff .svslide .isyntax .i2syntax .kfb .sdpc .avs .szi"
_SCANNERS += " .ndpis .tmap .mds .mdsx .zif .tron .vmic .ibl .dyqx"
_CAMERAS = ".heic .heif .hif .dng .raw .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .rw2 .raf .pef .srw"
_EDITORS = ".psd .psb .xcf .jxl .jxr .wdp .tga .pcx .exr .pict .pct .fits .qoi"
_UNREAD_SUFFIXES = frozenset(f"{_MICROSCOPES} {_SCANNERS} {_CAMERAS} {_EDITORS}".split())
UNREAD_SCANS = frozenset({*_SCANNERS.split(), ".dzi"})
_ARCHIVE_SUFFIXES = frozenset({".zip", ".7z", ".rar", ".tar", ".gz", ".tgz", ".bz2", ".xz"})
_CLUTTER = frozenset(
    {
        # Synology, QNAP, Buffalo and NetApp
        *("@eadir", "#recycle", "#snapshot", "@tmp", "@sharebin", "@synoresource"),
        *("@recycle", "@recently-snapshot", "@__thumb", "@transcode", "trashbox", "~snapshot"),
        # Windows, macOS and Linux
        *("$recycle.bin", "recycler", "recycled", "recycle bin", "system volume information"),
        *("dfsrprivate", "__macosx", "network trash folder", "temporary items", "lost+found"),
        # Picture viewers
        *("thumbs", "_thumbs", "thumbnails", "_thumbnails"),
        # Leica's logo and colour scales, and the label of an unpacked SZI
        *("metadata", "leicalogo.jpg", "associated_images"),
    }
)
_FOCUS = re.compile(r"(?<![a-z])(?:z|zs|zpos|zstack|zslice|slice|plane|focus|depth)[-_ =]*\d+")
_CHANNEL = re.compile(
    r"(?<![a-z])(?:(?:c|ch|chan|channel|w|d)[-_ =]*\d+|(?:r|g|b|red|green|blue)(?![a-z]))"
)


def is_clutter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or holds a system's thumbnails or deleted files."""
    return name.startswith(".") or name.lower() in _CLUTTER


def why_unread(file: Location) -> str | None:
    """Give cause and remedy, if the file is an image in a format that is not read."""
    if (suffix := suffix_of(file)) not in _UNREAD_SUFFIXES:
        return None
    return f"{file.name} is in the {suffix[1:].upper()} format, which is not read. {SAVE_AS}"


def is_image(file: Location) -> bool:
    """Tell by the suffix, or else by the content, whether a file is an image that is read."""
    if suffix := suffix_of(file):
        return suffix in IMAGE_SUFFIXES
    with suppress(InputError, OSError):
        return file.is_file() and bool(read_header(file.open("rb")))
    return False


def images_among(files: Sequence[Location], notes: list[str]) -> list[Location]:
    """Pick the files that become fields. One in a format that is not read will fail as such."""
    images = [file for file in files if is_image(file)]
    stems = {image.stem for image in images if suffix_of(image) not in MICROSCOPE_SUFFIXES}
    exported = [
        file for file in images if suffix_of(file) in MICROSCOPE_SUFFIXES and file.stem in stems
    ]
    images = [file for file in images if file not in exported]
    unread = exported + [file for file in files if why_unread(file)]
    if originals := [file.name for file in unread if file.stem in stems]:
        notes.append(f"Not read, since an image of the same name is: {listed(originals)}.")
    if archives := [file.name for file in files if suffix_of(file) in _ARCHIVE_SUFFIXES]:
        notes.append(f"Archives are not opened. Unpack any images in {listed(archives)}.")
    return images + [file for file in unread if file.stem not in stems]


class SetName(NamedTuple):
    field: str
    """What is left of the name, which the files of one field share."""
    channel: tuple[str, ...]


def name_in_set(stem: str) -> SetName | None:
    """Split a name such as `a_z03_ch01`. Only the pictures can confirm what it suggests."""
    name = stem.casefold()
    field = _CHANNEL.sub("*", _FOCUS.sub("*", name))
    return SetName(field, tuple(_CHANNEL.findall(name))) if field != name else None
