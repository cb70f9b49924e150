"""Small files in scanners' formats, with what OpenSlide documents as their necessary parts."""

import io
import re
import struct
from configparser import ConfigParser
from itertools import product

import cv2
import numpy as np
from PIL import Image
from pylibCZIrw.czi import create_czi

_SHORT, _LONG, _RATIONAL, _SIGNED, _FLOAT = 3, 4, 5, 9, 11
_MRXS_SIDE = 256


def _jpeg(image, **options):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0, **options)
    return file.getvalue()


def _shrunk(image, factor):
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def write_ndpi(file, image, um_per_px):
    """Write two levels and a black photograph. Each is one JPEG, with restart markers for tiles."""
    data, link_at = bytearray(b"II*\0" + bytes(8)), 4

    def appended(content):
        data.extend(bytes(len(data) % 2) + content)
        return len(data) - len(content)

    photograph = np.zeros((32, 96, 3), np.uint8)
    for lens, level in ((100, image), (25, _shrunk(image, 4)), (-1, photograph)):
        height, width = level.shape[:2]
        jpeg = _jpeg(level, restart_marker_rows=1)
        first = jpeg.index(b"\xff\xda") + 14
        starts = [first, *(mark.end() for mark in re.finditer(rb"\xff[\xd0-\xd7]", jpeg))]
        per_cm = appended(struct.pack("<II", round(1e6 * width / image.shape[1] / um_per_px), 100))
        tags = [
            (256, _LONG, 1, width),
            (257, _LONG, 1, height),
            (258, _SHORT, 3, appended(struct.pack("<3H", 8, 8, 8))),
            (259, _SHORT, 1, 7),
            (262, _SHORT, 1, 6),
            (273, _LONG, 1, appended(jpeg)),
            (277, _SHORT, 1, 3),
            (278, _LONG, 1, height),
            (279, _LONG, 1, len(jpeg)),
            (282, _RATIONAL, 1, per_cm),
            (283, _RATIONAL, 1, per_cm),
            (296, _SHORT, 1, 3),
            (65420, _LONG, 1, 1),
            (65421, _FLOAT, 1, int(np.float32(lens).view(np.uint32))),
            (65424, _SIGNED, 1, 0),
            (65426, _LONG, len(starts), appended(np.array(starts, "<u4").tobytes())),
        ]
        entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
        # The link to the next directory has 64 bits, and each value's high 32 follow it.
        start = appended(struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags)))
        struct.pack_into("<Q", data, link_at, start)
        link_at = start + 2 + len(entries)
    file.write_bytes(data)


def write_mrxs(file, image, um_per_px):
    """Write two levels, on a glass that is not scanned in its first two rows and columns."""
    side, folder = _MRXS_SIDE, file.with_suffix("")
    height, width = image.shape[:2]
    edges = (2 * side, -height % (2 * side)), (2 * side, -width % (2 * side)), (0, 0)
    glass = np.pad(image, edges, constant_values=220)
    n_rows, n_columns = glass.shape[0] // side, glass.shape[1] // side
    pictures, index = bytearray(), bytearray(b"01.02ID" + struct.pack("<4i", 15, 0, 0, 0))
    for level, step in enumerate((1, 2)):
        struct.pack_into("<i", index, 15 + 4 * level, len(index))
        places = [*product(range(2, n_rows, step), range(2, n_columns, step))]
        index += struct.pack("<4i", 0, len(index) + 8, len(places), 0)
        for row, column in places:
            part = glass[row * side :, column * side :][: side * step, : side * step]
            jpeg = _jpeg(_shrunk(part, step))
            index += struct.pack("<4i", row * n_columns + column, len(pictures), len(jpeg), 0)
            pictures += jpeg
    about = ConfigParser()
    about.optionxform = str
    about["GENERAL"] = {"SLIDE_ID": "ID", "SLIDE_VERSION": 1.9, "OBJECTIVE_MAGNIFICATION": 100}
    about["GENERAL"].update(IMAGENUMBER_X=str(n_columns), IMAGENUMBER_Y=str(n_rows))
    about["HIERARCHICAL"] = {
        "INDEXFILE": "Index.dat",
        "HIER_COUNT": 1,
        "HIER_0_NAME": "Slide zoom level",
        "HIER_0_COUNT": 2,
        **{f"HIER_0_VAL_{level}_SECTION": f"LEVEL_{level}" for level in (0, 1)},
        "NONHIER_COUNT": 1,
        "NONHIER_0_NAME": "Scan data layer",
        "NONHIER_0_COUNT": 1,
        "NONHIER_0_VAL_0": "ScanDataLayer_ScanMap",
    }
    about["DATAFILE"] = {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"}
    for level in (0, 1):
        about[f"LEVEL_{level}"] = {
            **{f"MICROMETER_PER_PIXEL_{axis}": um_per_px * 2**level for axis in "XY"},
            **dict.fromkeys(("OVERLAP_X", "OVERLAP_Y"), 0),
            **dict.fromkeys(("DIGITIZER_WIDTH", "DIGITIZER_HEIGHT"), side),
            "IMAGE_CONCAT_FACTOR": level,
            "IMAGE_FORMAT": "JPEG",
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
        }
    folder.mkdir()
    with (folder / "Slidedat.ini").open("w") as opened:
        about.write(opened)
    (folder / "Index.dat").write_bytes(index)
    (folder / "Data0000.dat").write_bytes(pictures)
    file.write_bytes(_jpeg(np.zeros((32, 96, 3), np.uint8)))


def write_czi(file, image, um_per_px):
    with create_czi(str(file)) as czi:
        czi.write(image[..., ::-1].copy())
        czi.write_metadata(scale_x=um_per_px / 1e6, scale_y=um_per_px / 1e6)
