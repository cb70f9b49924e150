"""Finding the slides and fields in INPUT, without opening any file."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from sperm_core.errors import InputError
from sperm_core.formats.images import IMAGE_SUFFIXES
from sperm_core.formats.parsing import RECEIPTS_FILE, group_masks
from tasks.store.store import MARKER

_UNREAD_SUFFIXES = frozenset(
    {
        ".czi",
        ".nd2",
        ".svs",
        ".ndpi",
        ".lif",
        ".vsi",
        ".mrxs",
        ".dcm",
        ".jp2",
        ".webp",
        ".heic",
        ".zvi",
        ".gif",
    }
)
_FORMATS = "JPEG, PNG, BMP or TIFF"


@dataclass(frozen=True)
class FieldSource:
    """One image file, which is one field unless it has pages."""

    field_id: str
    image: Path
    labels: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    """Label files by field. The file's fields are `field_id`, or `field_id#<page>`."""


@dataclass(frozen=True)
class SlideSource:
    slide_id: str
    location: Path
    """The folder, or the one image, with links resolved."""
    fields: tuple[FieldSource, ...]
    error: str | None = None
    um_per_px: float | None = None
    is_size_from_metadata: bool = False
    stain: str | None = None
    metadata: dict[str, str] | None = None
    """This and `stain` come from a sample sheet. None leaves what the store knows."""


@dataclass
class Sources:
    slides: list[SlideSource] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def as_text(name: str) -> str:
    """A file's name as an id: the same from a Mac as from Windows, and even if it is not UTF-8."""
    return normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def find_slides(given: Path, prefix: str = "", labels: Path | None = None) -> Sources:
    """Each folder that holds images is a slide. Masks below `labels` are passed over."""
    root = Path(os.path.abspath(given))  # noqa: PTH100 (a link keeps the name that was typed)
    try:
        root.stat()
    except OSError as error:
        raise InputError(
            f"Cannot read the input {given}: {error.strerror}. Check the path."
        ) from error

    found = Sources()
    if not root.is_dir():
        if root.suffix.lower() not in IMAGE_SUFFIXES:
            kind = root.suffix[1:].upper() if root.suffix.lower() in _UNREAD_SUFFIXES else None
            what = f"is in the {kind} format, which is not read" if kind else "is not an image"
            raise InputError(f"{given} {what}. Give a {_FORMATS} file, a folder or a sample sheet.")
        found.slides.append(slide_of(prefixed(prefix, root.stem), root, [root]))
        return found

    skip = (
        labels.resolve() if labels and not root.resolve().is_relative_to(labels.resolve()) else None
    )
    for folder, files in _walk(root):
        slide_id = prefixed(
            prefix, folder.relative_to(root).as_posix() if folder != root else root.name
        )
        if isinstance(files, OSError):
            error_text = f"Cannot list {folder}: {files.strerror}."
            found.slides.append(SlideSource(slide_id, folder.resolve(), (), error_text))
            continue
        if skip and folder.resolve().is_relative_to(skip) and _are_masks(files):
            continue
        if images := sort_files(files, folder, found.notes):
            found.slides.append(slide_of(slide_id, folder, images))
    if not any(slide.fields for slide in found.slides):
        causes = [slide.error or "" for slide in found.slides] + found.notes
        raise InputError(
            " ".join([f"{given} holds no images. Give a folder with {_FORMATS} files.", *causes])
        )
    first, *others = found.slides
    for position, other in enumerate(others, 1):
        # Only INPUT itself, which is named rather than given a path, can clash with a subfolder.
        if other.slide_id == first.slide_id:
            clash = f"{first.location} and {other.location} would have one slide_id. Rename one."
            found.slides[position] = SlideSource(other.slide_id, other.location, (), clash)
    return found


def prefixed(prefix: str, name: str) -> str:
    if prefix and {"", ".", ".."} & set(prefix.strip("/").split("/")):
        raise InputError(f"'{prefix}' is not a usable prefix. Give a name, such as --prefix lab-a.")
    return as_text(f"{prefix.strip('/')}/{name}" if prefix else name)


def slide_folder(root: Path, slide_id: str) -> Path:
    """Where a slide's exports and labels lie. No id, such as `../x`, leads out of `root`."""
    escaped = {"": "%2F", ".": "%2E", "..": "%2E%2E"}
    parts = slide_id.replace("\0", "%00").split("/")
    return root.joinpath(*(escaped.get(part, part) for part in parts))


def sort_files(files: list[Path], where: Path, notes: list[str]) -> list[Path]:
    """The images among these files. Those in a format that is not read get a note."""
    if unread := [file.name for file in files if file.suffix.lower() in _UNREAD_SUFFIXES]:
        notes.append(f"Not read, as not {_FORMATS}: {listed(unread)} in {where}.")
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def slide_of(slide_id: str, location: Path, images: list[Path]) -> SlideSource:
    by_id = defaultdict(list)
    for image in images:
        by_id[as_text(image.stem)].append(image)
    clashes = [" and ".join(one.name for one in same) for same in by_id.values() if len(same) > 1]
    error = f"{listed(clashes)} would have one field_id. Rename or move one." if clashes else None
    fields = tuple(FieldSource(field_id, same[0]) for field_id, same in sorted(by_id.items()))
    return SlideSource(slide_id, location.resolve(), fields, error)


def _are_masks(files: list[Path]) -> bool:
    """LabelMe saves beside the images, so a labels folder may be a slide too."""
    images = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    masks = {file for field in group_masks(files).values() for file in field}
    return images == masks and not {file.with_suffix(".json") for file in images} & set(files)


def _walk(root: Path) -> Iterator[tuple[Path, list[Path] | OSError]]:
    """Each folder once, in order, with its files. A folder's own name wins over a link to it."""
    seen: set[Path] = set()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            entries = [entry for entry in entries if not entry.name.startswith(".")]
            folders = [Path(entry) for entry in entries if os.path.isdir(entry)]  # noqa: PTH112
        except OSError as error:
            yield folder, error
            continue
        # Our own output holds pictures too.
        if not {MARKER, RECEIPTS_FILE} & {entry.name for entry in entries}:
            yield folder, sorted({Path(entry) for entry in entries} - set(folders))
            links = [one for one in reversed(folders) if one.is_symlink()]
            waiting = links + waiting + [one for one in reversed(folders) if one not in links]
