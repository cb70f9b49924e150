"""What label files say about one field, and how to tell a person's work from our own export."""

import base64
import hashlib
import zlib
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from sperm_core.base.sperm import Part, Sperm

PROVENANCE_FILE = "provenance.json"
"""Every export has one at its top. It holds no labels."""


class PackedSperm(BaseModel):
    """A `Sperm` as JSON, exact to the pixel."""

    top: int = Field(ge=0)
    left: int = Field(ge=0)
    height: int = Field(ge=1)
    width: int = Field(ge=1)
    parts: str
    confidence: float
    flags: tuple[str, ...]
    source: Literal["engine", "labels"]

    @classmethod
    def of(cls, sperm: Sperm) -> Self:
        height, width = sperm.parts.shape
        parts = base64.b64encode(zlib.compress(sperm.parts.tobytes())).decode()
        return cls.model_validate(vars(sperm) | {"parts": parts, "height": height, "width": width})

    def unpack(self) -> Sperm:
        try:
            data = zlib.decompressobj().decompress(
                base64.b64decode(self.parts), self.height * self.width
            )
        except zlib.error as error:
            raise ValueError("a packed mask is damaged") from error
        parts = np.frombuffer(data, np.uint8).reshape(self.height, self.width).copy()
        if not 0 < parts.max() <= max(Part):
            raise ValueError("a packed mask is damaged")
        return Sperm(self.top, self.left, parts, self.confidence, self.flags, self.source)


class Receipt(BaseModel):
    """Travels with an export. Whatever no longer matches it was edited."""

    image_digest: str
    corrected: bool
    """The field was already a person's work when it was exported."""
    sperm: dict[str, PackedSperm]
    """By the fingerprint of what was written for each."""
    sperm_ids: list[int] = []
    """In the same order. Without any they count from 1."""


@dataclass(frozen=True)
class FieldLabels:
    sperm: list[Sperm]
    receipt: Receipt | None = None
    edited: bool = True
    """False if the files are just as an export left them."""
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    """Flags and descriptions that someone set. They change no mask, but must not be overwritten."""

    @property
    def by_person(self) -> bool:
        return self.edited or (self.receipt is not None and self.receipt.corrected)


def fingerprint(sperm: Sperm) -> str:
    place = f"{sperm.top} {sperm.left} {sperm.parts.shape}".encode()
    return hashlib.sha256(place + sperm.parts.tobytes()).hexdigest()[:24]


def reconcile(
    drawn: list[Sperm], receipt: Receipt | None, warnings: tuple[str, ...] = ()
) -> FieldLabels:
    """Give each unedited sperm back its exact mask, its confidence and its source."""
    if receipt is None:
        return FieldLabels(drawn, warnings=warnings)
    prints = [fingerprint(cell) for cell in drawn]
    sperm = [
        receipt.sperm[key].unpack() if key in receipt.sperm else cell
        for key, cell in zip(prints, drawn, strict=True)
    ]
    edited = set(prints) != set(receipt.sperm) or bool(warnings)
    return FieldLabels(sperm, receipt, edited, warnings)
