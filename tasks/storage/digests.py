"""Short strings that stand for content."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def digest_of(*values: Any) -> str:
    """128 bits that stand for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def source_digest(file: Path) -> str:
    """Digest one of our own files. On Windows, Git may have changed how its lines end."""
    if file.suffix in (".onnx", ".safetensors"):
        return file_digest(file)
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def pixels_digest(content: Path | bytes) -> str:
    """Digest a readable image file without its comments and tags. Decoding would cost far more."""
    data = content.read_bytes() if isinstance(content, Path) else content
    split = {b"\xff\xd8": _jpeg_parts, b"\x89P": _png_parts, b"II": _tiff_parts, b"MM": _tiff_parts}
    digest = hashlib.sha256()
    for part in split[data[:2]](data) if data[:2] in split else [data]:
        digest.update(part)
    return digest.hexdigest()[:32]


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    from PIL import ExifTags, Image

    yield repr(Image.open(io.BytesIO(data)).getexif().get(ExifTags.Base.Orientation, 1)).encode()
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] not in (0xDA, 0xFF):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        # From 0xE0 on they are tags and comments, but 0xEE says how colours are coded.
        if data[at + 1] < 0xE0 or data[at + 1] == 0xEE:
            yield data[at:end]
        at = end
    yield data[at : data.rfind(b"\xff\xd9")]


def _png_parts(data: bytes) -> Iterator[bytes]:
    at = 8
    while (kind := data[at + 4 : at + 8]) not in (b"", b"IEND"):
        body = data[at + 8 : at + 8 + int.from_bytes(data[at : at + 4])]
        # A capital marks the chunks that decoding needs. Others may turn the picture.
        if kind[:1].isupper() or kind == b"eXIf" or b"Orientation" in body:
            yield body
        at += len(body) + 12


def _tiff_parts(data: bytes) -> Iterator[bytes]:
    from tifffile import TiffFile

    with TiffFile(io.BytesIO(data)) as file:
        for page in (page.aspage() for page in file.pages):
            tags = [page.tags.valueof(name) for name in ("Orientation", "ColorMap")]
            yield repr((page.shape, page.dtype, page.photometric, tags)).encode()
            for at, size in zip(page.dataoffsets, page.databytecounts, strict=False):
                yield data[at : at + size]


def folder_digest(folder: Path, *patterns: str) -> str:
    """Digest the content of the files that match, wherever the folder lies."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return digest_of(sorted(map(source_digest, files)))
