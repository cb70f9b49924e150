"""Finding the slides and fields in INPUT."""

import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from sperm_core.formats.images import SAVE_AS
from sperm_core.formats.parsing import group_masks
from tasks.inputs.file_kinds import UNREAD_SCANS, images_among, is_image, why_unread
from tasks.inputs.folders import Listed, walk
from tasks.inputs.scan_files import scan_name, split_off_scans
from tasks.storage.files import changed_at, is_dicom, suffix_of
from tasks.storage.locations import ODD_KEY_MESSAGE, Location, S3Path, cause, stored_location
from tasks.storage.names import as_text

_FORMATS = "JPEG, PNG, BMP or TIFF"
_WEB_TILE = re.compile(
    r"(.+)(_files/\d+/\d+_\d+|/TileGroup\d+/\d+-\d+-\d+|/(full|[\d,]+)/[^/]+/0/default)\.\w+"
)
"""A tile's path in Deep Zoom, Zoomify and IIIF. The first group names the scan."""


class EmptyInputError(InputError):
    """The input is there, and holds no image."""


@dataclass(frozen=True)
class FieldSource:
    """One image file, which is one field unless it has pages."""

    field_id: str
    image: Location
    labels: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    """Label files by field. The file's fields are `field_id`, or `field_id#<page>`."""


class PackedFields(Sequence[FieldSource]):
    """Compressed, because a run holds those of a whole archive: millions of paths."""

    __slots__ = ("_length", "_packed")

    def __init__(self, images: dict[str, Location]) -> None:
        rows = [
            [
                field_id,
                str(image),
                *((image.etag, image.modified_at) if isinstance(image, S3Path) else ()),
            ]
            for field_id, image in images.items()
        ]
        self._length, self._packed = len(rows), zlib.compress(json.dumps(rows).encode())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[FieldSource]:
        return iter(_unpacked(self._packed))

    def __getitem__(self, position: Any) -> Any:
        return _unpacked(self._packed)[position]


@lru_cache(maxsize=32)
def _unpacked(packed: bytes) -> tuple[FieldSource, ...]:
    fields = []
    for field_id, text, *version in json.loads(zlib.decompress(packed)):
        image = stored_location(text)
        if isinstance(image, S3Path):
            image = S3Path(image.bucket, image.key, *version)
        fields.append(FieldSource(field_id, image))
    return tuple(fields)


@dataclass(frozen=True, slots=True)
class SlideSource:
    slide_id: str
    location: Location
    """The folder, or the one image, with links resolved."""
    fields: Sequence[FieldSource]
    error: str | None = None
    um_per_px: float | None = None
    is_size_from_metadata: bool = False
    stain: str | None = None
    metadata: dict[str, str] | None = None
    sample_id: str | None = None
    """These and `stain` come from a sample sheet. None leaves what the store knows."""
    notes: tuple[str, ...] = ()
    is_scan: bool = False
    """Then `fields` holds its one file."""

    @property
    def modified_at(self) -> float | None:
        """The Unix time of its newest change."""
        times = []
        for place in (self.location, *(file.image for file in self.fields)):
            if isinstance(place, S3Path):
                times.append(place.modified_at)
            else:
                with suppress(OSError):
                    times.append(changed_at(place))
        return max(times, default=0) or None


@dataclass(frozen=True, slots=True)
class Description:
    """What a sample sheet says of a slide, besides where it is."""

    row: int
    typed_id: str
    um_per_px: float | None
    stain: str
    metadata: dict[str, str]
    sample_id: str | None

    def of(self, slide: SlideSource) -> SlideSource:
        said = {
            name: getattr(self, name) for name in ("um_per_px", "stain", "metadata", "sample_id")
        }
        return replace(slide, **said)


@dataclass
class Sources:
    slides: list[SlideSource] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_one_image: bool = False
    described: dict[str, Description] = field(default_factory=dict)
    """By `slide_id`, the stored slides that only get metadata."""
    expected: dict[str, Description] = field(default_factory=dict)
    """What a sheet says of ids that neither INPUT nor the store has."""


def find_slides(
    typed: Location,
    prefix: str = "",
    labels: Path | None = None,
    listing: Iterator[Listed] | None = None,
) -> Sources:
    """Make a slide of each scan or folder of images. Masks below `labels` are passed over."""
    root, is_folder = _look_at(typed)
    found = Sources()
    if not is_folder:
        if split_off_scans([root], [])[0]:
            return Sources([scan_of(prefixed(prefix, scan_name(root)), root)], is_one_image=True)
        if cause_unread := why_unread(root):
            raise InputError(cause_unread)
        if not is_image(root):
            raise InputError(
                f"{typed} is not an image. Give a {_FORMATS} file, a folder or a sample sheet (CSV "
                "or xlsx)."
            )
        return Sources([slide_of(prefixed(prefix, root.stem), root, [root])], is_one_image=True)

    skip = labels.resolve() if labels else None
    if skip and (isinstance(root, S3Path) or root.resolve().is_relative_to(skip)):
        skip = None
    slide_folders: set[Location] = set()
    with_scans: set[Location] = set()
    web_scans: dict[str, SlideSource] = {}
    for folder, files in listing or walk(root):
        slide_id = _id_below(root, folder, prefix)
        if isinstance(files, OSError):
            error_text = f"Cannot list {folder}: {cause(files)}. Check its permissions."
            found.slides.append(SlideSource(slide_id, folder.resolve(), (), error_text))
            continue
        if skip and Path(str(folder)).resolve().is_relative_to(skip) and _are_masks(files):
            continue
        if web_scan := _web_scan(root, files, prefix):
            web_scans.setdefault(web_scan.slide_id, web_scan)
            continue
        notes: list[str] = []
        odd = [file for file in files if isinstance(file, S3Path) and file.is_odd]
        usual = [file for file in files if file not in odd]
        scans, others = split_off_scans(usual, notes, folder.parent in with_scans)
        if scans or any(suffix_of(file) in (*UNREAD_SCANS, ".vsi") for file in others):
            with_scans.add(folder)
        images = images_among(others, notes)
        if images and all(map(why_unread, images)) and folder.parent in slide_folders:
            # A slide's folder of camera originals is a problem, but no slide of its own.
            names = listed([file.name for file in images], 20)
            error_text = f"It holds only formats that are not read: {names}. {SAVE_AS}"
            found.slides.append(SlideSource(slide_id, folder.resolve(), (), error_text))
        elif images:
            found.slides.append(replace(slide_of(slide_id, folder, images), notes=tuple(notes)))
            slide_folders |= {folder} - {root}
        else:
            found.notes += [f"{slide_id}: {note}" for note in notes]
        # A DICOM scan's files are named by numbers, and its folder by people.
        is_its_folder = len(scans) == 1 and is_dicom(scans[0]) and not images
        found.slides += [
            scan_of(
                slide_id if is_its_folder else _id_below(root, folder / scan_name(scan), prefix),
                scan,
            )
            for scan in scans
        ]
        # Whose field such a key is cannot be told, so it is a problem of its own.
        found.slides += [
            SlideSource(_id_below(root, key, prefix), key, (), f"{key}: {ODD_KEY_MESSAGE}.")
            for key in images_among(odd, [])
        ]
    found.slides += web_scans.values()
    if not listing and not any(slide.fields for slide in found.slides):
        causes = [slide.error or "" for slide in found.slides] + found.notes
        raise (InputError if found.slides else EmptyInputError)(
            " ".join([f"{typed} holds no images. Give a folder with {_FORMATS} files.", *causes])
        )
    by_id: dict[str, SlideSource] = {}
    for position, other in enumerate(found.slides):
        # A scan can clash with a folder, and so can INPUT, which is named rather than given a path.
        if (first := by_id.setdefault(other.slide_id, other)) is not other:
            clash = f"{first.location} and {other.location} would have one slide_id. Rename one."
            found.slides[position] = SlideSource(other.slide_id, other.location, (), clash)
    return found


def _web_scan(root: Location, files: Sequence[Location], prefix: str) -> SlideSource | None:
    """Give the one problem that stands for all folders of a scan that was cut up for browsers."""
    if not (files and (tile := _WEB_TILE.fullmatch(str(files[0]).replace(os.sep, "/")))):
        return None
    is_below = len(tile[1]) > len(str(root))
    slide_id = _id_below(root, stored_location(tile[1]) if is_below else root, prefix)
    error = "Deep Zoom, Zoomify and IIIF tiles are not read. Give the scan that they were cut from."
    return replace(scan_of(slide_id, files[0]), error=error)


def _id_below(root: Location, place: Location, prefix: str) -> str:
    below = str(place).removeprefix(str(root)).replace(os.sep, "/").lstrip("/")
    return prefixed(prefix, below or root.name)


def _look_at(typed: Location) -> tuple[Location, bool]:
    """Give its full name, and whether it is a folder."""
    if isinstance(typed, S3Path):
        # Keys that are limited to a folder's contents may not ask about the folder's own name.
        file = typed.as_file() if suffix_of(typed) and not any(typed.entries()) else None
        return file or typed, file is None
    root = Path(os.path.abspath(typed))  # noqa: PTH100 (a link keeps the name that was typed)
    try:
        root.stat()
    except OSError as error:
        raise InputError(
            f"Cannot read the input {typed}: {error.strerror}. Check the path."
        ) from error
    return root, root.is_dir()


def prefixed(prefix: str, name: str) -> str:
    if prefix and {"", ".", ".."} & set(prefix.strip("/").split("/")):
        raise InputError(f"'{prefix}' is not a usable prefix. Give a name, such as --prefix lab-a.")
    return as_text(f"{prefix.strip('/')}/{name}" if prefix else name)


def slide_of(slide_id: str, location: Location, images: Iterable[Location]) -> SlideSource:
    by_id = defaultdict(list)
    for image in images:
        has_stem = suffix_of(image) and not why_unread(image)
        by_id[as_text(image.stem if has_stem else image.name)].append(image)
    clashes = [
        " and ".join(image.name for image in same) for same in by_id.values() if len(same) > 1
    ]
    error = f"{listed(clashes)} would have one field_id. Rename or move one." if clashes else None
    fields = PackedFields({field_id: by_id[field_id][0] for field_id in sorted(by_id)})
    return SlideSource(slide_id, location.resolve(), fields, error)


def scan_of(slide_id: str, file: Location) -> SlideSource:
    fields = PackedFields({as_text(scan_name(file)): file})
    return SlideSource(slide_id, file.resolve(), fields, is_scan=True)


def _are_masks(listed: Sequence[Location]) -> bool:
    """LabelMe saves beside the images, so a labels folder may be a slide too."""
    files = [file for file in listed if isinstance(file, Path)]
    images = {file for file in files if is_image(file)}
    masks = {file for field in group_masks(files).values() for file in field}
    return images == masks and not {file.with_suffix(".json") for file in images} & set(files)
