import struct

import cv2
import numpy as np
import pytest

from sperm_core.base.errors import InputError
from sperm_core.formats.images import decode_image, inspect_image
from tests.support import small_smear


def entry(name, value):
    """Encode a value of the metadata, or a level of them."""
    head = bytes([len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if not isinstance(value, dict):
        kind, layout = {bool: (1, "?"), int: (2, "<i"), float: (6, "<d")}[type(value)]
        return bytes([kind]) + head + struct.pack(layout, value)
    inner = b"".join(entry(*item) for item in value.items())
    sizes = struct.pack("<IQ", len(value), 13 + len(head) + len(inner))
    return b"\x0b" + head + sizes + inner + bytes(8 * len(value))


def chunk(name, content, name_bytes=4072):
    sizes = struct.pack("<IIQ", 0x0ABECEDA, name_bytes, len(content))
    return sizes + name.encode().ljust(name_bytes, b"\0") + content


def nd2(images, um_per_px=None, n_channels=1, n_depths=1):
    height, width, _ = images[0].shape
    attributes = {"uiWidth": width, "uiWidthBytes": 3 * width, "uiHeight": height, "uiComp": 3}
    attributes |= {"uiBpcInMemory": 8, "uiBpcSignificant": 8, "uiSequenceCount": len(images)}
    plane = {"uiCompCount": 3 // n_channels, "pFluorescentProbe": {"m_uiColor": 0}}
    planes = {f"a{number}": plane for number in range(n_channels)}
    picture = {"bCalibrated": bool(um_per_px), "dCalibration": um_per_px or 1.0}
    picture["sPicturePlanes"] = {"uiCount": n_channels, "sPlaneNew": planes}
    depths = {"eType": 4, "uLoopPars": {"uiCount": n_depths, "dZStep": 0.5}}
    contents = {
        "ImageAttributesLV!": entry("SLxImageAttributes", attributes),
        "ImageMetadataSeqLV|0!": entry("SLxPictureMetadata", picture),
        **({"ImageMetadataLV!": entry("SLxExperiment", depths)} if n_depths > 1 else {}),
    }
    for number, image in enumerate(images):
        contents[f"ImageDataSeq|{number}!"] = bytes(8) + image[..., ::-1].tobytes()
    data, places = chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32), b""
    for name, content in contents.items():
        places += name.encode() + struct.pack("<QQ", len(data), len(content))
        data += chunk(name, content)
    places += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(data))
    return data + chunk("ND2 FILEMAP SIGNATURE NAME 0001!", places)


def test_a_field_has_its_colours_and_only_a_calibrated_pixel_size(tmp_path):
    image = small_smear(1).image
    (tmp_path / "a.nd2").write_bytes(nd2([image], 0.069))
    assert np.array_equal(decode_image(tmp_path / "a.nd2"), image)
    assert inspect_image(tmp_path / "a.nd2").um_per_px == 0.069
    assert inspect_image(nd2([image])).um_per_px is None


def test_a_focus_stack_gives_its_sharpest_plane():
    image = small_smear(1).image
    stack = nd2([cv2.GaussianBlur(image, (0, 0), 3), image], n_depths=2)
    assert np.array_equal(decode_image(stack), image)


def test_channels_a_cut_file_and_a_missing_plane_are_refused():
    images = [small_smear(1).image]
    with pytest.raises(InputError, match="several channels"):
        decode_image(nd2(images, n_channels=3))
    for damaged in (nd2(images)[:-9000], nd2(images, n_depths=2)):
        with pytest.raises(InputError, match="damaged"):
            decode_image(damaged)
