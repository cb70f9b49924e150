"""Drawing a head's vacuoles, acrosome and nucleus at the field's resolution."""

import cv2
import numpy as np

from sperm_core.base.sperm import HEAD, Part
from sperm_core.engines.parts.maps import LEVELS
from sperm_core.geometry.canvas import Canvas

_HEAD_LEVEL = 0.5
_VACUOLE_LEVEL = 0.45
_SURE_VACUOLE_LEVEL = 0.75
_MIN_VACUOLE_UM2 = 0.07
_MIN_PART_UM2 = 0.5
_ACROSOME_ODDS = 2.5
"""Where the stain deepens slowly, the labels end the acrosome early: at even odds, a third of the
heads that specialists call normal (HuSHeM) fall short of the manual's 40%. A sharp edge stays."""


def draw_head(canvas: Canvas, head_numbers: np.ndarray, number: int) -> np.ndarray:
    """Draw a head's parts. `head_numbers` has the head's number at each pixel of the maps, or 0."""
    rows, columns = canvas.map_box()
    percent = cv2.merge([canvas.maps.channels[part, rows, columns] for part in HEAD])
    vacuole, acrosome, nucleus = cv2.split(canvas.upsample(percent) / LEVELS)
    numbers = head_numbers[rows, columns]
    own, others = (
        canvas.upsample(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1)) if mask.any() else 0
        for mask in (numbers == number, (numbers > 0) & (numbers != number))
    )
    head = ((vacuole + acrosome + nucleus > _HEAD_LEVEL) & (own > others + 0.02)) | (own > 0.9)
    head = _largest(head)

    px_um2 = canvas.maps.field_um_per_px**2
    cap = _largest(head & (_ACROSOME_ODDS * acrosome > nucleus))
    if np.count_nonzero(cap) * px_um2 < _MIN_PART_UM2:
        cap[:] = False
    parts = head * np.uint8(Part.ACROSOME)
    labels, areas = _pieces(head & ~cap)
    least_px = max(1, min(areas.max(), _MIN_PART_UM2 / px_um2))
    parts[(areas >= least_px).take(labels)] = Part.NUCLEUS

    if (is_sure := head & (vacuole > _SURE_VACUOLE_LEVEL)).any():
        labels, areas = _pieces(head & (vacuole > _VACUOLE_LEVEL))
        has_sure = np.bincount(labels[is_sure], minlength=len(areas)) > 0
        parts[(has_sure & (areas >= _MIN_VACUOLE_UM2 / px_um2)).take(labels)] = Part.VACUOLE
    return parts


def _pieces(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the pieces from 1, and give the area for each number. That of the background is 0."""
    n_labels, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    if n_labels == 2:
        return labels, np.array([0, np.count_nonzero(mask)])
    return labels, np.bincount(labels[mask], minlength=1)


def _largest(mask: np.ndarray) -> np.ndarray:
    labels, areas = _pieces(mask)
    return mask & (labels == areas.argmax())
