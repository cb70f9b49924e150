"""TIFF files as microscope software writes them: their planes, colours and pixel size."""

import logging
import math
from dataclasses import dataclass
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from sperm_core.base.errors import InputError
from sperm_core.base.pixel_size import same_pixel_size
from sperm_core.formats.pixels import as_rgb, check_size, turned_upright

MAX_PAGES = 2000
# Inches and centimetres are left out: ImageJ derives those from a DPI tag.
_UM_PER_UNIT = {"nm": 1e-3, "mm": 1e3} | dict.fromkeys(
    ("µm", "μm", "um", "micron", "microns", "micrometer", "\\u00b5m"), 1.0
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


class Tiff:
    def __init__(self, file: BinaryIO) -> None:
        self._file = tiff = TiffFile(file, name="image")
        if tiff.is_svs or tiff.is_ndpi:
            raise InputError("The file is a whole-slide scan (SVS or NDPI). Export fields from it.")
        self._check_whole()
        self.is_ome = bool(tiff.is_ome)
        # tifffile takes any page of half the size for a pyramid's level. Only the file can say so.
        first, *others = (level for series in tiff.series for level in series.levels)
        previews = (other.keyframe.is_reduced or other.keyframe.is_subifd for other in others)
        self._series = [
            first,
            *(other for other, skip in zip(others, previews, strict=True) if not skip),
        ]
        frames = [series.keyframe for series in self._series]
        self.n_pixels = max(frame.imagelength * frame.imagewidth for frame in frames)
        check_size(self.n_pixels)
        self.planes = [plane for n in range(len(self._series)) for plane in self._planes_of(n)]

    def read(self, number: int) -> np.ndarray:
        plane = self.planes[number]
        series = self._series[plane.series]
        first = series.keyframe
        pixels = series.asarray(key=list(plane.pages), maxworkers=1)
        if len(plane.pages) > 1 or first.axes.startswith("S"):
            pixels = np.moveaxis(pixels.reshape(-1, first.imagelength, first.imagewidth), 0, -1)
        pixels = pixels.reshape(first.imagelength, first.imagewidth, -1)
        orientation = int(first.tags.valueof("Orientation", 1))
        return as_rgb(turned_upright(_as_light(pixels, first), orientation))

    def um_per_px(self) -> float | None:
        """From OME or ImageJ metadata. 1 µm is a placeholder, and over 20 µm comes from DPI."""
        sizes = [size for size in self._stated_sizes() if 0 < size < 20 and size != 1]
        if not all(same_pixel_size(size, sizes[0]) for size in sizes):
            raise InputError(
                f"Its metadata gives pixel sizes from {min(sizes):g} to {max(sizes):g} µm. Pixels "
                "must be square, and the same on every page."
            )
        return float(f"{sizes[0]:.6g}") if sizes else None

    def _stated_sizes(self) -> list[float]:
        if self.is_ome:
            images = ElementTree.fromstring(self._file.ome_metadata or "").findall(".//{*}Pixels")
            return [
                float(image.get(name, 0)) * _UM_PER_UNIT.get(image.get(f"{name}Unit", "µm"), 0)
                for image in images
                for name in ("PhysicalSizeX", "PhysicalSizeY")
            ]
        unit = str((self._file.imagej_metadata or {}).get("unit", "")).lower()
        tags = self._file.pages.first.tags
        resolutions = (tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
        return [
            _UM_PER_UNIT.get(unit, 0) * units / pixels for pixels, units in resolutions if pixels
        ]

    def _planes_of(self, number: int) -> list[Plane]:
        series = self._series[number]
        first = series.keyframe
        across = series.axes[: series.axes.index("Y")].replace("S", "")
        shape = series.shape[: len(across)]
        if math.prod(shape) != len(series.pages):
            across, shape = "Q", (len(series.pages),)
        pages = np.arange(math.prod(shape)).reshape(shape)
        if "C" in across:
            pages = np.moveaxis(pages, across.index("C"), -1)
            if pages.shape[-1] != 3 or first.samplesperpixel != 1:
                raise InputError(f"It has {pages.shape[-1]} channels. Save it as RGB or grey.")
        else:
            pages = pages[..., None]
        focus = across.replace("C", "").find("Z") if self.is_ome else -1
        return [
            Plane(
                number,
                tuple(pages[at].tolist()),
                (number, *(at[:focus] + at[focus + 1 :] if focus >= 0 else at)),
            )
            for at in np.ndindex(pages.shape[:-1])
        ]

    def _check_whole(self) -> None:
        """tifffile reads as many pages as are left of a truncated file, and zeros for the rest."""
        file, pages = self._file.filehandle, self._file.pages
        if len(pages) > MAX_PAGES:
            raise InputError(f"It has {len(pages)} pages, and the limit is {MAX_PAGES}. Split it.")
        check_size(pages.first.imagelength * pages.first.imagewidth)
        ends = [
            sum(part)
            for page in pages
            for part in zip(page.dataoffsets, page.databytecounts, strict=True)
        ]
        file.seek(pages.next_page_offset or 0)
        has_lost_pages = any(file.read(self._file.tiff.offsetsize))
        if has_lost_pages or max(ends) > file.size:
            raise InputError("The image is damaged: the file is truncated.")


def _as_light(pixels: np.ndarray, page: Any) -> np.ndarray:
    """Grey or RGB in which larger is brighter, from height x width x samples."""
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    match page.photometric:
        case PHOTOMETRIC.RGB:
            return pixels
        case PHOTOMETRIC.YCBCR if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            return pixels
        case PHOTOMETRIC.MINISBLACK:
            return pixels if pixels.shape[2] == 3 else pixels[..., 0]
        case PHOTOMETRIC.MINISWHITE:
            return min(white, 2**page.bitspersample - 1) - pixels[..., 0]
        case PHOTOMETRIC.PALETTE:
            colours = page.colormap.T
            return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)[
                pixels[..., 0]
            ]
        case PHOTOMETRIC.SEPARATED:
            clear = 1 - pixels[..., :4] / np.float32(white)
            return (255 * clear[..., :3] * clear[..., 3:]).round().astype(np.uint8)
    raise InputError(
        f"Its colour model, {PHOTOMETRIC(page.photometric).name}, is not read. Save it as RGB."
    )
