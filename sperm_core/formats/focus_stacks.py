"""Which pages of a TIFF are separate fields, and which are one field in different focus."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from sperm_core.formats.tiff import Tiff
from sperm_core.geometry.resample import resize

PagesAre = Literal["auto", "fields", "focus"]
_SKETCH = (64, 64)
_SAME_SCENE = 0.75
"""Unrelated real fields correlate below 0.3, and a field with its defocused self above 0.85."""


@dataclass(frozen=True, eq=False)
class _Glance:
    plane: int
    sketch: np.ndarray
    """Of unit length, too coarse to show focus, and without the uneven light that all share."""
    merit: tuple[int, float]
    """Size, since a later page may be a preview, and then sharpness."""


def choose_planes(tiff: Tiff, pages_are: PagesAre) -> tuple[tuple[int, ...], str | None]:
    """The sharpest plane of each field, and a note if the pictures had to tell."""
    if pages_are == "fields":
        return tuple(range(len(tiff.planes))), None
    stacks = [plane.stack for plane in tiff.planes]
    is_stated = pages_are == "focus" or len(set(stacks)) < len(stacks)
    fields: dict[object, list[_Glance]] = {}
    key: object = None
    for number, stack in enumerate(stacks):
        glance = _glance(tiff, number)
        if is_stated:
            key = None if pages_are == "focus" else stack
        elif not fields or np.vdot(glance.sketch, fields[key][-1].sketch) < _SAME_SCENE:
            key = number
        fields.setdefault(key, []).append(glance)
    planes = tuple(max(field, key=lambda page: page.merit).plane for field in fields.values())
    taken_as = "a focus stack of one field" if len(planes) == 1 else f"{len(planes)} fields"
    note = (
        f"The file does not say whether its {len(stacks)} pages are fields or a focus stack. By "
        f"their look they are {taken_as}. To decide, set preprocess.tiff_pages to fields or focus."
    )
    return planes, None if is_stated else note


def _glance(tiff: Tiff, plane: int) -> _Glance:
    grey = cv2.cvtColor(tiff.read(plane), cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey /= max(float(grey.mean()), 1)
    small = resize(grey, _SKETCH)
    # Compressed, so that tails count beside heads.
    stain = np.arcsinh((1 - small / np.maximum(cv2.GaussianBlur(small, (0, 0), 16), 0.01)) / 0.03)
    sketch = cv2.GaussianBlur(stain, (0, 0), 1) - cv2.GaussianBlur(stain, (0, 0), 3)
    # Smoothed, so that noise does not pass for detail.
    sharpness = float(cv2.Laplacian(cv2.GaussianBlur(grey, (0, 0), 2), -1).var())
    return _Glance(plane, sketch / (np.linalg.norm(sketch) + 1e-9), (grey.size, sharpness))
