"""TIFF files as microscope software writes them: their planes, and the pixels of each."""

import logging
import math
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from sperm_core.base.errors import InputError
from sperm_core.formats.damage import (
    TruncatedError,
    check_compressed_end,
    check_raw_end,
    start_of_final_zeros,
)
from sperm_core.formats.pixels import as_rgb, check_size, from_black, full_scale, turned_upright
from sperm_core.formats.tiff_metadata import TiffMetadata, is_from_scanner

MAX_PAGES = 2000
_BY_PAGES_ALONE: dict[str, Any] = dict.fromkeys(
    ("is_ome", "is_imagej", "is_shaped", "is_mmstack"), False
)

# Its warnings name the file, and would reach Dask's log.
logging.getLogger("tifffile").setLevel(logging.CRITICAL + 1)


@dataclass(frozen=True)
class Plane:
    """One picture: a page, or three pages that are its red, green and blue."""

    series: int
    pages: tuple[int, ...]
    stack: tuple[int, ...]
    """Shared by planes that OME metadata gives as one field at several heights."""
    z: int
    t: int
    """Where Bio-Formats puts it. Pages that say nothing of themselves are time points there."""
    orientation: int = 1


class Tiff:
    def __init__(self, file: BinaryIO) -> None:
        self._file = tiff = TiffFile(file, name="image", _multifile=False)
        check_count(len(tiff.pages))
        if is_from_scanner(tiff):
            raise InputError(
                "The file is a whole-slide scan. Keep it apart from fields, with its own suffix."
            )
        check_size(tiff.pages.first.imagelength * tiff.pages.first.imagewidth)
        self._pages = list(tiff.pages)
        self.metadata = TiffMetadata(tiff)
        self._check_pages_whole()
        if self.metadata.is_part_of_set() and self.metadata.has_separate_channels():
            raise InputError(
                "It is one part of a multi-file OME-TIFF with separate channels. Export each "
                "field as one RGB file."
            )
        if self.metadata.is_part_of_set() or not _describes(tiff, self._pages):
            file.seek(0)
            self._file = tiff = TiffFile(file, name="image", **_BY_PAGES_ALONE)
        self._series = _without_previews(tiff)
        frames = [series.keyframe for series in self._series]
        self.n_pixels = max(frame.imagelength * frame.imagewidth for frame in frames)
        check_size(self.n_pixels)
        self._check_pixels_whole(file)
        self.planes = [plane for n in range(len(self._series)) for plane in self._planes_of(n)]

    @property
    def um_per_px(self) -> float | None:
        return self.metadata.um_per_px()

    @property
    def written_at(self) -> str:
        tags = self._file.pages.first.tags
        return tags.valueof("ExifTag", {}).get("DateTimeOriginal") or tags.valueof("DateTime", "")

    @property
    def is_grey(self) -> bool:
        first = self._series[0].keyframe
        return first.samplesperpixel < 3 and len(self.planes[0].pages) == 1

    def read(self, number: int) -> np.ndarray:
        plane = self.planes[number]
        series = self._series[plane.series]
        first = series.keyframe
        if series.is_truncated:
            pixels = np.stack([self._read_headless(series, page) for page in plane.pages])
        else:
            pixels = series.asarray(key=list(plane.pages), maxworkers=1)
        if len(plane.pages) > 1 or first.axes.startswith("S"):
            pixels = np.moveaxis(pixels.reshape(-1, first.imagelength, first.imagewidth), 0, -1)
        pixels = self._as_light(pixels.reshape(first.imagelength, first.imagewidth, -1), first)
        if first.photometric != PHOTOMETRIC.PALETTE and pixels.shape[2:] == (3,):
            order = self.metadata.channel_order(plane.series)
            pixels = pixels if order == (0, 1, 2) else pixels[..., np.argsort(order)]
        return as_rgb(turned_upright(pixels, plane.orientation))

    def _read_headless(self, series: Any, page: int) -> np.ndarray:
        """ImageJ gives a large stack one header, and its pictures follow each other."""
        first = series.keyframe
        self._file.filehandle.seek(series.dataoffset + page * first.nbytes)
        return self._file.filehandle.read_array(self._file.byteorder + first.dtype.char, first.size)

    def _planes_of(self, number: int) -> list[Plane]:
        series = self._series[number]
        first = series.keyframe
        if first.imagedepth > 1:
            raise InputError("It is a volume in one page. Save it with a page for each picture.")
        n_pages = series.size // first.size if series.is_truncated else len(series.pages)
        check_count(n_pages)
        across = series.axes[: series.axes.index("Y")].replace("S", "")
        shape = series.shape[: len(across)]
        if math.prod(shape) != n_pages:
            across, shape = "Q", (n_pages,)
        pages = np.arange(n_pages).reshape(shape)
        # Pages that are in colour already are whole pictures, whatever they are called.
        if "C" in across and first.samplesperpixel == 1:
            pages = np.moveaxis(pages, across.index("C"), -1)
            across = across.replace("C", "")
            if pages.shape[-1] != 3:
                raise InputError(f"It has {pages.shape[-1]} channels. Save it as RGB or grey.")
        else:
            pages = pages[..., None]
        has_axes = series.kind in ("ome", "imagej")
        planes, turn = [], int(first.tags.valueof("Orientation", 1))
        for count, at in enumerate(np.ndindex(pages.shape[:-1])):
            place = dict(zip(across, at, strict=True))
            stack = [i for axis, i in place.items() if axis != "Z"] if series.kind == "ome" else at
            z, t = (place.get("Z", 0), place.get("T", 0)) if has_axes else (0, count)
            planes.append(Plane(number, tuple(pages[at].tolist()), (number, *stack), z, t, turn))
        return planes

    def _check_pages_whole(self) -> None:
        """tifffile reads as many pages as are left of a truncated file."""
        file, pages = self._file.filehandle, self._file.pages
        file.seek(pages.next_page_offset or 0)
        has_lost_pages = any(file.read(self._file.tiff.offsetsize))
        if has_lost_pages or not all(page.shape for page in self._pages):
            raise TruncatedError
        if len(pages) == 1 and (n_pictures := self.metadata.n_imagej_pictures) > 1:
            # With nothing after its one picture, the file only kept a stack's description.
            first = pages.first
            n_held = (file.size - first.dataoffsets[0]) / first.nbytes
            if first.offset < first.dataoffsets[0] and 1.001 < n_held < n_pictures:
                raise TruncatedError

    def _check_pixels_whole(self, file: BinaryIO) -> None:
        """tifffile gives zeros for pixels that lie beyond the end of the file."""
        ends = [
            (series.dataoffset + series.nbytes, series.keyframe)
            for series in self._series
            if series.is_truncated
        ]
        pages = [*self._pages, *(series.pages[-1] for series in self._series)]
        ends += [
            (max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))), page.keyframe)
            for page in pages
        ]
        end, last = max(ends, key=lambda pair: pair[0])
        if end > self._file.filehandle.size:
            raise TruncatedError
        zeros_from = start_of_final_zeros(file)
        if last.compression != COMPRESSION.NONE:
            check_compressed_end(zeros_from, end)
            return
        tiled = last.is_tiled
        samples = 1 if last.axes.startswith("S") else last.samplesperpixel
        row_bytes = math.ceil(
            (last.tilewidth or last.imagewidth) * samples * last.bitspersample / 8
        )
        # The last tile is padded with zeros, to the right of the picture and below it.
        right = row_bytes * (-last.imagewidth % last.tilewidth) // last.tilewidth if tiled else 0
        below = -last.imagelength % last.tilelength if tiled else 0
        data = range(end - sum(last.databytecounts), end - right)
        check_raw_end(file, zeros_from, data, row_bytes, row_bytes * (below + 1))

    def _as_light(self, pixels: np.ndarray, page: Any) -> np.ndarray:
        """Make grey or RGB in which larger is brighter, from height x width x samples."""
        match page.photometric:
            case PHOTOMETRIC.RGB:
                return pixels
            case PHOTOMETRIC.YCBCR if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
                return pixels
            case PHOTOMETRIC.MINISBLACK | PHOTOMETRIC.MINISWHITE:
                pixels = from_black(pixels if pixels.shape[2] == 3 else pixels[..., 0])
                if page.photometric == PHOTOMETRIC.MINISWHITE or self.metadata.has_inverting_lut():
                    return self._inverted(pixels, page)
                return pixels
            case PHOTOMETRIC.PALETTE:
                colours = page.colormap.T
                colours = colours >> 8 if colours.max() > 255 else colours
                return colours.astype(np.uint8)[pixels[..., 0]]
            case PHOTOMETRIC.SEPARATED:
                white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
                clear = 1 - pixels[..., :4] / np.float32(white)
                return (255 * clear[..., :3] * clear[..., 3:]).round().astype(np.uint8)
        raise InputError(
            f"Its colour model, {PHOTOMETRIC(page.photometric).name}, is not read. Save it as RGB."
        )

    def _inverted(self, pixels: np.ndarray, page: Any) -> np.ndarray:
        if page.bitspersample <= 8:
            return 2**page.bitspersample - 1 - pixels.astype(np.uint8)
        # A camera's 12 bits lie in 16, so black is not the largest value that fits.
        stated = self.metadata.brightest_value()
        stated = 0 if stated == 2**page.bitspersample - 1 else stated
        return full_scale(max(stated, float(pixels.max()))) - pixels.astype(np.float32)


def check_count(n_pages: int) -> None:
    if n_pages > MAX_PAGES:
        raise InputError(f"It has {n_pages} pages, and the limit is {MAX_PAGES}. Split it.")


def _describes(tiff: TiffFile, pages: list[Any]) -> bool:
    """Tell whether the metadata fits. Tools that add or drop pages often leave it as it was."""
    levels = [level for series in tiff.series for level in series.levels]
    n_full_size = sum(page.shape == pages[0].shape for page in pages)
    lacks_pages = tiff.is_ome and any(page is None for level in levels for page in level.pages)
    return not lacks_pages and sum(len(level.pages) for level in levels) >= n_full_size


def _without_previews(tiff: TiffFile) -> list[Any]:
    """tifffile takes any page of half the size for a pyramid's level. Only the file can say so."""
    levels = [level for series in tiff.series for level in series.levels]
    largest = max(level.keyframe.size for level in levels)
    full = [level for level in levels if not level.keyframe.is_reduced]
    pictures = [
        level for level in full if not level.keyframe.is_subifd or level.keyframe.size == largest
    ]
    return pictures or [level for level in levels if level.keyframe.size == largest]
