"""Drawing a head's vacuoles, acrosome and nucleus at the field's resolution."""

import cv2
import numpy as np

from sperm_core.base.sperm import HEAD, Part
from sperm_core.engines.parts.maps import LEVELS
from sperm_core.geometry.canvas import Canvas

_HEAD_LEVEL = 0.5
_VACUOLE_LEVEL = 0.4
_SURE_VACUOLE_LEVEL = 0.75
_MIN_VACUOLE_UM2 = 0.07
_MIN_PART_UM2 = 0.5
_ACROSOME_ODDS = 2.5
"""Where the stain deepens slowly, the labels end the acrosome early: at even odds, a third of the
heads that specialists call normal (HuSHeM) fall short of the manual's 40%. A sharp edge stays."""


def draw_head(canvas: Canvas, head_numbers: np.ndarray, number: int) -> np.ndarray:
    """`head_numbers` holds the number of the head at each pixel of the maps, or 0."""
    rows, columns = canvas.map_box()
    vacuole, acrosome, nucleus = (
        canvas.upsample(canvas.maps.channels[part, rows, columns]) / LEVELS for part in HEAD
    )
    numbers = head_numbers[rows, columns]
    own, others = (
        canvas.upsample(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1))
        for mask in (numbers == number, (numbers > 0) & (numbers != number))
    )
    head = ((vacuole + acrosome + nucleus > _HEAD_LEVEL) & (own > others + 0.02)) | (own > 0.9)
    head = _largest(head)

    px_um2 = canvas.maps.field_um_per_px**2
    cap = _largest(head & (_ACROSOME_ODDS * acrosome > nucleus))
    if cap.sum() * px_um2 < _MIN_PART_UM2:
        cap[:] = False
    rest = head & ~cap
    parts = np.where(head, Part.ACROSOME, 0).astype(np.uint8)
    parts[_large(rest, min(_MIN_PART_UM2 / px_um2, _largest(rest).sum()))] = Part.NUCLEUS

    spots = _large(head & (vacuole > _VACUOLE_LEVEL), _MIN_VACUOLE_UM2 / px_um2)
    labels = _labels(spots)
    parts[np.isin(labels, labels[spots & (vacuole > _SURE_VACUOLE_LEVEL)])] = Part.VACUOLE
    return parts


def _labels(mask: np.ndarray) -> np.ndarray:
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1]


def _largest(mask: np.ndarray) -> np.ndarray:
    labels = _labels(mask)
    return mask & (labels == np.bincount(labels[mask], minlength=1).argmax())


def _large(mask: np.ndarray, min_area_px: float) -> np.ndarray:
    labels = _labels(mask)
    return mask & (np.bincount(labels.ravel()) >= min_area_px)[labels]
