"""A field as a JPEG, and its sperm as SVG paths to lay over it."""

import io
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Part, Shape, Sperm
from sperm_core.geometry.resample import resize, scaled_shape
from tasks.results.published import source_image
from tasks.storage.parquet import Row
from tasks.store.slides import FieldRecord

_FINEST_UM_PER_PX = 0.05
_MARGIN_UM, _HEAD_VIEW_UM = 1.5, 9.0
_JPEG_MAX_SIDE = 16_000


@dataclass(frozen=True)
class SpermPicture:
    """Coordinates are the field's pixels. A view is an SVG `viewBox`."""

    row: Row
    outlines: dict[str, str]
    centreline: str
    whole_view: str
    head_view: str
    label_at: tuple[float, float]


@dataclass(frozen=True)
class FieldPicture:
    number: int
    height: int
    width: int
    has_image: bool
    sperm: list[SpermPicture]


def draw_field(
    number: int,
    field: FieldRecord,
    sperm: list[Sperm],
    rows: list[Row],
    shape: Shape,
    um_per_px: float,
) -> tuple[FieldPicture, bytes]:
    image = None
    with suppress(InputError):
        image = source_image(field)
    shown_um = max(um_per_px, _FINEST_UM_PER_PX, um_per_px * max(shape) / _JPEG_MAX_SIDE)
    shown = (
        np.full((1, 1, 3), 230, np.uint8)
        if image is None
        else resize(image, scaled_shape(shape, um_per_px, shown_um))
    )
    jpeg = io.BytesIO()
    Image.fromarray(shown).save(jpeg, "JPEG", quality=85)
    drawn = [_draw_sperm(cell, row, um_per_px) for cell, row in zip(sperm, rows, strict=True)]
    return FieldPicture(number, *shape, image is not None, drawn), jpeg.getvalue()


def _draw_sperm(sperm: Sperm, row: Row, um_per_px: float) -> SpermPicture:
    height, width = sperm.parts.shape
    middle = sperm.left + width / 2, sperm.top + height / 2
    head = middle if row["head_x_px"] is None else (row["head_x_px"], row["head_y_px"])
    centreline = zip(row["centreline_x_px"] or (), row["centreline_y_px"] or (), strict=True)
    return SpermPicture(
        row=row,
        outlines={
            part.name.lower(): _outline(sperm, part)
            for part in reversed(Part)
            if part in sperm.parts
        },
        centreline=" ".join(f"{x:.1f},{y:.1f}" for x, y in centreline),
        whole_view=_square(middle, max(height, width) + 2 * _MARGIN_UM / um_per_px),
        head_view=_square(head, _HEAD_VIEW_UM / um_per_px),
        label_at=(round(head[0]), round(head[1])),
    )


def _outline(sperm: Sperm, part: Part) -> str:
    mask, corner = sperm.mask(part).view(np.uint8), (sperm.left, sperm.top)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
    rings = (cv2.approxPolyDP(contour, 0.7, closed=True).ravel() for contour in contours)
    return "".join(f"M{' '.join(map(str, ring))}Z" for ring in rings)


def _square(centre: tuple[float, float], side: float) -> str:
    return f"{centre[0] - side / 2:.0f} {centre[1] - side / 2:.0f} {side:.0f} {side:.0f}"
