"""What ingest remembers of a picture that may be one of several files of a field."""

import base64
from typing import Self

import numpy as np
from pydantic import BaseModel

from sperm_core.formats.focus_stacks import glance_at


class Look(BaseModel):
    sketch: str
    """In bytes, as base64. Empty for bare glass, which resembles any other."""
    merit: tuple[int, float]
    is_one_channel: bool
    """It is grey, or tinted in one pure colour."""

    @classmethod
    def of(cls, image: np.ndarray) -> Self:
        glance = glance_at(image)
        coarse = glance.sketch[::2, ::2]
        packed = np.round(coarse * (127 / (np.abs(coarse).max() + 1e-9))).astype(np.int8)
        sample = image[::8, ::8]
        is_tinted = np.count_nonzero(sample.max(axis=(0, 1))) == 1
        return cls(
            sketch="" if glance.is_blank else base64.b64encode(packed.tobytes()).decode(),
            merit=glance.merit,
            is_one_channel=bool(is_tinted or not np.ptp(sample, axis=2).any()),
        )

    def unit_sketch(self) -> np.ndarray:
        sketch = np.frombuffer(base64.b64decode(self.sketch), np.int8).astype(np.float32)
        return sketch / np.linalg.norm(sketch)
