"""The shape of one synthetic sperm, in µm."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import Part, Shape, Sperm

_STEP_UM = 0.04


@dataclass(frozen=True)
class SpermGeometry:
    """An elliptical head, and a flagellum that leaves its rear pole. Angles are in radians."""

    head_x_um: float
    head_y_um: float
    heading: float
    """The direction from the head's centre to the neck, from the x axis towards the y axis."""
    head_length_um: float = 4.6
    head_width_um: float = 2.8
    acrosome_length_fraction: float = 0.48
    vacuole_diameter_um: float = 0.0
    neck_bend: float = 0.0
    midpiece_length_um: float = 4.0
    midpiece_width_um: float = 0.62
    tail_length_um: float = 38.0
    tail_width_um: float = 0.48
    """At the midpiece. The tail narrows by a third towards its tip."""
    tail_curvature_per_um: tuple[float, ...] = (0.0,)
    """At evenly spaced places from midpiece to tip, and linear between them."""
    cytoplasm_diameter_um: float = 0.0
    cytoplasm_at_um: float = 1.5
    """From the neck to the droplet's centre, along the midpiece."""
    break_um: tuple[float, float] = (0.0, 0.0)
    """The tail is missing between these distances from the neck."""
    second_tail_turn: float = 0.0
    """Unless 0, a second flagellum leaves the neck at this angle to the first."""
    second_head_turn: float = 0.0
    """Unless 0, a second head lies on the neck at this angle to the first."""

    def flagellum(self) -> tuple[np.ndarray, np.ndarray]:
        """Points (x, y) from neck to tip, and the arc length to each."""
        length = self.midpiece_length_um + self.tail_length_um
        arc = np.linspace(0, length, round(length / _STEP_UM) + 1)
        knots = np.linspace(self.midpiece_length_um, length, len(self.tail_curvature_per_um))
        curvature = np.interp(arc, knots, self.tail_curvature_per_um, left=0)
        angle = self.heading + self.neck_bend + np.cumsum(curvature[1:]) * arc[1]
        neck = complex(self.head_x_um, self.head_y_um)
        neck += self.head_length_um / 2 * np.exp(1j * self.heading)
        points = neck + np.concatenate([[0], np.cumsum(np.exp(1j * angle)) * arc[1]])
        return np.column_stack([points.real, points.imag]), arc

    def rasterise(self, shape: Shape, um_per_px: float) -> Sperm:
        """The pixels whose centres lie in each part. The head must be in the field."""
        parts = np.zeros(shape, np.uint8)
        if self.cytoplasm_diameter_um:
            self._draw_cytoplasm(parts, um_per_px)
        if self.second_tail_turn:
            twin = replace(self, neck_bend=self.neck_bend + self.second_tail_turn)
            twin._draw_flagellum(parts, um_per_px)
        self._draw_flagellum(parts, um_per_px)
        if self.second_head_turn:
            self._second_head()._draw_head(parts, um_per_px)
        self._draw_head(parts, um_per_px)
        return Sperm.cropped(parts)

    def _second_head(self) -> "SpermGeometry":
        heading = self.heading + self.second_head_turn
        shift = self.head_length_um / 2 * (np.exp(1j * self.heading) - np.exp(1j * heading))
        x_um, y_um = self.head_x_um + shift.real, self.head_y_um + shift.imag
        return replace(self, head_x_um=x_um, head_y_um=y_um, heading=heading)

    def _draw_cytoplasm(self, parts: np.ndarray, um_per_px: float) -> None:
        points, arc = self.flagellum()
        centre, radius = (
            points[arc.searchsorted(self.cytoplasm_at_um)],
            self.cytoplasm_diameter_um / 2,
        )
        pixels = _pixels_near(centre[None], radius, parts.shape, um_per_px)
        inside = np.hypot(*(pixels[:, ::-1] * um_per_px - centre).T) <= radius
        parts[tuple(pixels[inside].T)] = Part.CYTOPLASM

    def _draw_flagellum(self, parts: np.ndarray, um_per_px: float) -> None:
        points, arc = self.flagellum()
        reach_um = max(self.midpiece_width_um, self.tail_width_um)
        pixels = _pixels_near(points[::5], reach_um, parts.shape, um_per_px)
        distance, nearest = KDTree(points).query(pixels[:, ::-1] * um_per_px)
        along_tail = (arc[nearest] - self.midpiece_length_um) / max(self.tail_length_um, _STEP_UM)
        in_tail = along_tail > 0
        width = np.where(in_tail, self.tail_width_um * (1 - along_tail / 3), self.midpiece_width_um)
        # The tip is cut square, so that the mask is as long as the curve.
        inside = (distance <= width / 2) & (nearest < len(arc) - 1)
        inside &= (arc[nearest] <= self.break_um[0]) | (arc[nearest] >= self.break_um[1])
        parts[tuple(pixels[inside].T)] = np.where(in_tail, Part.TAIL, Part.MIDPIECE)[inside]

    def _draw_head(self, parts: np.ndarray, um_per_px: float) -> None:
        centre = np.array([[self.head_x_um, self.head_y_um]])
        pixels = _pixels_near(centre, self.head_length_um / 2, parts.shape, um_per_px)
        offset = (pixels[:, ::-1] * um_per_px - centre) @ [1, 1j] * np.exp(-1j * self.heading)
        along, across = offset.real / self.head_length_um, offset.imag / self.head_width_um
        part = np.where(along + 0.5 < self.acrosome_length_fraction, Part.ACROSOME, Part.NUCLEUS)
        part[abs(offset + self.head_length_um / 4) < self.vacuole_diameter_um / 2] = Part.VACUOLE
        inside = np.hypot(along, across) <= 0.5
        parts[tuple(pixels[inside].T)] = part[inside]


def _pixels_near(
    points_um: np.ndarray, reach_um: float, shape: tuple[int, ...], um_per_px: float
) -> np.ndarray:
    """List the rows and columns of the field in a square around each point."""
    reach = int(reach_um / um_per_px) + 2
    is_near = np.zeros(shape, bool)
    for x, y in np.rint(points_um / um_per_px).astype(int).tolist():
        top, bottom, left, right = (
            max(0, end) for end in (y - reach, y + reach + 1, x - reach, x + reach + 1)
        )
        is_near[top:bottom, left:right] = True
    return np.column_stack(np.divmod(np.flatnonzero(is_near), shape[1]))


def random_geometry(rng: np.random.Generator, x_um: float, y_um: float) -> SpermGeometry:
    """A sperm with its head at (x, y), and sizes that vary about as those in a stained smear."""
    return SpermGeometry(
        head_x_um=x_um,
        head_y_um=y_um,
        heading=rng.uniform(0, 2 * np.pi),
        head_length_um=rng.uniform(3.8, 5.6),
        head_width_um=rng.uniform(2.3, 3.3),
        acrosome_length_fraction=rng.uniform(0.3, 0.6),
        vacuole_diameter_um=rng.uniform(0.5, 1.0) * (rng.random() < 0.3),
        neck_bend=rng.normal(0, 0.2),
        midpiece_length_um=rng.uniform(3.5, 4.6),
        midpiece_width_um=rng.uniform(0.58, 0.75),
        tail_length_um=rng.uniform(30, 45),
        tail_width_um=rng.uniform(0.44, 0.54),
        tail_curvature_per_um=tuple(rng.normal(0, 0.07, 7)),
    )
