"""Finding the heads in the maps, and drawing their parts at full resolution."""

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from sperm_core.base.sperm import HEAD, Part
from sperm_core.engines.parts.maps import HEAD_CORE, LEVELS, PartMaps
from sperm_core.geometry.canvas import Canvas
from sperm_core.untangle.heads import Head

_MIN_CORE_UM2 = 0.6

_HEAD_LEVEL = 0.5
_VACUOLE_LEVEL = 0.4
_SURE_VACUOLE_LEVEL = 0.75
_MIN_VACUOLE_UM2 = 0.07
_MIN_PART_UM2 = 0.5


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
    cap = _largest(head & (acrosome > nucleus))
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


def find_heads(maps: PartMaps, min_area_um2: float) -> list[Head]:
    """From top to bottom."""
    percent = maps.channels[1 : Part.MIDPIECE].sum(axis=0, dtype=np.int16)
    _, blobs, stats, _ = cv2.connectedComponentsWithStats((percent > LEVELS // 2).view(np.uint8))
    min_area_px = min_area_um2 / maps.um_per_px**2
    heads = []
    for label in 1 + np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area_px):
        left, top, width, height, _ = stats[label].tolist()
        box = slice(top, top + height), slice(left, left + width)
        blob = ndimage.binary_fill_holes(blobs[box] == label)
        shares = _split(blob, maps.channels[HEAD_CORE][box], maps.um_per_px)
        for number, (rows, columns) in enumerate(ndimage.find_objects(shares), 1):
            mask = shares[rows, columns] == number
            if mask.sum() >= min_area_px:
                corner = top + rows.start, left + columns.start
                heads.append(Head.from_mask(mask, *corner, maps.um_per_px))
    return sorted(heads, key=lambda head: (head.centre.imag, head.centre.real))


def _split(blob: np.ndarray, core_percent: np.ndarray, um_per_px: float) -> np.ndarray:
    """Number the pixels of a blob from 1, by the core that they belong to."""
    cores = ndimage.label(blob & (core_percent > LEVELS / 2))[0]
    large = np.bincount(cores.ravel()) * um_per_px**2 >= _MIN_CORE_UM2
    large[0] = False
    if large.sum() < 2:
        return blob.astype(np.int32)
    cores = (np.cumsum(large) * large)[cores]
    return watershed(ndimage.distance_transform_edt(cores == 0), cores, mask=blob, connectivity=2)
