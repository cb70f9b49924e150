"""The head: its ellipse, its outline, and the parts inside it."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from sperm_core.base.sperm import HEAD, Part, Sperm
from sperm_core.geometry.lobes import split_lobes
from sperm_core.measure.head.outline import Outline, measure_outline
from sperm_core.measure.settings import MeasureSettings

# Parts drawn one by one leave slivers between them, up to twice this wide.
_SLIVER_UM = 0.1
_MIN_WIDTH_PX = 4
_MIN_PIECE_FRACTION = 0.3
_MIN_CAP_FRACTION = 0.1
# Two ellipses that touch fill at most 0.88 of their hull, and an oval cut by a tail about 0.9.
_MIN_CUT_HEAD_SOLIDITY = 0.85
# An outline that fills less of its own ellipse is a scribble, not a head.
_MIN_ELLIPSE_FILL = 0.6


@dataclass(frozen=True, eq=False)
class Head:
    """One solid head. Points in this package are complex numbers, x + iy, in pixels."""

    parts: np.ndarray
    """The parts in a box around the head, 0 outside it."""
    solid: np.ndarray
    corner: complex
    """Where the box lies in the field."""
    count: int
    in_pieces: bool
    centre: complex
    axis: complex
    """A unit vector along the long axis, towards either pole."""
    length_px: float
    width_px: float

    @property
    def is_degenerate(self) -> bool:
        ellipse_area = np.pi / 4 * self.length_px * self.width_px
        return self.width_px < _MIN_WIDTH_PX or self.solid.sum() < _MIN_ELLIPSE_FILL * ellipse_area

    def rim(self) -> np.ndarray:
        """List the pixels of the field just outside the head."""
        cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
        rows, columns = np.nonzero(cv2.dilate(self.solid, cross, iterations=2) > self.solid)
        return self.corner + columns + 1j * rows

    def distance_px(self, points: np.ndarray) -> np.ndarray:
        """Measure how far outside the ellipse points are, along the line from its centre."""
        local = (points - self.centre) / self.axis
        radii = 2 * np.hypot(local.real / (self.length_px + 1), local.imag / (self.width_px + 1))
        return abs(local) * (1 - 1 / np.maximum(radii, 1))


def find_head(sperm: Sperm, um_per_px: float) -> Head | None:
    """Find the largest head in the mask, with the ellipse that has the same second moments."""
    mask = cv2.inRange(sperm.parts, int(min(HEAD)), int(max(HEAD)))
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        return None
    reach = max(1, round(_SLIVER_UM / um_per_px))
    pad = 4 * reach + 2
    box = np.s_[top : top + height, left : left + width]
    parts = cv2.copyMakeBorder(sperm.parts[box] & mask[box], *[pad] * 4, cv2.BORDER_CONSTANT)
    solid, count, in_pieces = _largest_solid(parts, reach)
    if (lobes := split_lobes(solid, parts == int(Part.ACROSOME), um_per_px)) is not None:
        larger = 1 + np.bincount(lobes.ravel())[1:].argmax()
        solid, count = (lobes == larger).view(np.uint8), count + 1

    corner = complex(sperm.left + left - pad, sperm.top + top - pad)
    moments = cv2.moments(solid, binaryImage=True)
    area = moments["m00"]
    mean_variance = (moments["mu20"] + moments["mu02"]) / (2 * area)
    stretch = complex(moments["mu20"] - moments["mu02"], 2 * moments["mu11"]) / (2 * area)
    return Head(
        parts=parts * solid,
        solid=solid,
        corner=corner,
        count=count,
        in_pieces=in_pieces,
        centre=corner + complex(moments["m10"], moments["m01"]) / area,
        axis=complex(np.exp(0.5j * np.angle(stretch))),
        length_px=4 * (mean_variance + abs(stretch)) ** 0.5,
        width_px=4 * max(mean_variance - abs(stretch), 0) ** 0.5,
    )


def _largest_solid(parts: np.ndarray, reach: int) -> tuple[np.ndarray, int, bool]:
    """Give the largest head without holes, the number of heads, and whether it was in pieces."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * reach + 1,) * 2)
    closed = cv2.morphologyEx((parts > 0).view(np.uint8), cv2.MORPH_CLOSE, disc)
    pieces = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    areas = np.array([cv2.contourArea(piece) for piece in pieces])
    outline = pieces[areas.argmax()]
    count = int((areas >= _MIN_PIECE_FRACTION * areas.max()).sum())
    if len(pieces) > 1:
        hull = cv2.convexHull(np.concatenate(pieces))
        if areas.sum() >= _MIN_CUT_HEAD_SOLIDITY * cv2.contourArea(hull) > 0:
            outline, count = hull, 1
    solid = cv2.drawContours(np.zeros_like(closed), [outline], 0, 1, cv2.FILLED)
    return solid, count, len(pieces) > 1


def _outline(head: Head, neck: complex | None, um_per_px: float) -> Outline:
    """Orient it: the rear is away from the acrosome, else at the neck, else the narrower pole."""
    centre = head.centre - head.corner
    outline = measure_outline(head.solid, centre, head.axis, head.length_px, um_per_px)
    rows, columns = np.nonzero(head.parts == int(Part.ACROSOME))
    if _MIN_CAP_FRACTION < len(rows) / head.solid.sum() < 1 - _MIN_CAP_FRACTION:
        backwards = centre - complex(columns.mean(), rows.mean())
    elif neck is not None:
        backwards = neck - head.centre
    else:
        backwards = outline.taper * head.axis
    is_reversed = (backwards / head.axis).real < 0
    return outline.reversed() if is_reversed else outline


def head_columns(
    head: Head, neck: complex | None, um_per_px: float, settings: MeasureSettings
) -> dict[str, Any]:
    """Measure the head's columns of Chen et al. (2024), Table II, and CASA programs' indices."""
    margin = settings.head_margin_um
    length, width = head.length_px * um_per_px - margin, head.width_px * um_per_px - margin
    area_kept = length * width / ((length + margin) * (width + margin))
    area = int(head.solid.sum()) * um_per_px**2 * area_kept
    outline = _outline(head, neck, um_per_px)
    perimeter = outline.perimeter_um - np.pi * margin
    profile = tuple(across / head.width_px for across in outline.widths_px)
    inside = _inner_columns(head.parts, um_per_px, settings)
    inside |= {name: inside[name] * area_kept for name in ("acrosome_area_um2", "nucleus_area_um2")}
    return inside | {
        "head_count": head.count,
        "head_length_um": length,
        "head_width_um": width,
        "head_ellipticity": length / width,
        "head_axis_deg": float(np.angle(head.axis, deg=True)),
        "head_area_um2": area,
        "head_perimeter_um": perimeter,
        "head_elongation": (length - width) / (length + width),
        "head_roughness": 4 * np.pi * area / perimeter**2,
        "head_regularity": np.pi * length * width / (4 * area),
        "head_taper": outline.taper,
        "head_asymmetry": outline.asymmetry,
        "head_width_profile": profile,
        "acrosome_fraction": inside["acrosome_area_um2"] / area,
    }


def _inner_columns(
    parts: np.ndarray, um_per_px: float, settings: MeasureSettings
) -> dict[str, Any]:
    """Measure the head's parts. A vacuole adds its area to the part with most of its rim."""
    px_area = um_per_px**2
    areas = np.bincount(parts.ravel(), minlength=len(Part) + 1) * px_area
    count, labels = cv2.connectedComponents((parts == int(Part.VACUOLE)).view(np.uint8))
    hosts, vacuole_areas = [], []
    for label in range(1, count):
        vacuole = (labels == label).view(np.uint8)
        rim = np.bincount(parts[cv2.dilate(vacuole, None, iterations=2) > 0], minlength=len(areas))
        host = Part.NUCLEUS if rim[Part.NUCLEUS] > rim[Part.ACROSOME] else Part.ACROSOME
        area = cv2.countNonZero(vacuole) * px_area
        areas[host] += area
        if area >= settings.vacuole_min_area_um2:
            hosts.append(host)
            vacuole_areas.append(area)
    return {
        "acrosome_area_um2": float(areas[Part.ACROSOME]),
        "nucleus_area_um2": float(areas[Part.NUCLEUS]),
        "vacuole_count": len(hosts),
        "vacuole_area_um2": sum(vacuole_areas, 0.0),
        "vacuole_largest_area_um2": max(vacuole_areas, default=0.0),
        "nucleus_vacuole_count": hosts.count(Part.NUCLEUS),
    }
