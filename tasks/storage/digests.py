"""Short strings that stand for content."""

import hashlib
import json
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


def folder_digest(folder: Path, *patterns: str) -> str:
    """Digest the content of the files that match, wherever the folder lies."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return digest_of(sorted(map(source_digest, files)))
