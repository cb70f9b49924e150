"""Tails drawn from curves whose length, width and curvature are known exactly."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import Part, Shape, Sperm

KINDS = ("straight", "arc", "S-curve", "loop")
UM_PER_PX = 0.053
FIELD: Shape = (3000, 3000)
_STEP_PX = 0.25


@dataclass(frozen=True, eq=False)
class DrawnTail:
    """A ribbon of even width whose two ends are cut square."""

    points: np.ndarray
    """x + iy, a quarter of a pixel apart."""
    width_px: float
    mean_curvature_per_px: float

    @property
    def length_px(self) -> float:
        return (len(self.points) - 1) * _STEP_PX

    def rasterise(self, gaps_px: tuple[tuple[float, float], ...] = ()) -> Sperm:
        """The pixels whose centres lie on the ribbon, except between each pair of arc lengths."""
        reach = int(self.width_px / 2) + 4
        square = np.arange(-reach, reach + 1)
        square = (square + 1j * square[:, None]).ravel()
        near = np.rint(self.points[::16])[:, None] + square
        rows, columns = np.divmod(np.unique(near.imag * FIELD[1] + near.real).astype(int), FIELD[1])
        # Each end goes on for one more point, and the pixels nearest to those are left out.
        line = np.pad(self.points, 1, "reflect", reflect_type="odd")
        distance, nearest = KDTree(np.c_[line.real, line.imag]).query(
            np.c_[columns, rows], distance_upper_bound=self.width_px / 2
        )
        inside = np.isfinite(distance) & (nearest > 0) & (nearest < len(line) - 1)
        for start, stop in gaps_px:
            inside &= (nearest * _STEP_PX < start) | (nearest * _STEP_PX > stop)
        rows, columns = rows[inside], columns[inside]
        parts = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1), np.uint8)
        parts[rows - rows.min(), columns - columns.min()] = Part.TAIL
        return Sperm(int(rows.min()), int(columns.min()), parts)


def random_tail(kind: str, rng: np.random.Generator) -> DrawnTail:
    """300 to 850 px long (16 to 45 µm), 5 to 14 px wide, at any angle."""
    length_px = rng.uniform(500 if kind == "loop" else 300, 850)
    along = np.linspace(0, 1, round(length_px / _STEP_PX))
    match kind:
        case "straight":
            bend = 0 * along
        case "arc":
            bend = rng.uniform(0.8, 4.5) + 0 * along
        case "S-curve":
            bend = rng.uniform(3, 8) * np.sin(2 * np.pi * along * rng.uniform(1, 1.5))
        case "loop":
            bump = np.exp(-(((along - rng.uniform(0.45, 0.55)) / rng.uniform(0.1, 0.16)) ** 2))
            bend = rng.uniform(4.4, 5.6) * bump / bump.mean()
    turns = rng.choice([-1, 1]) * bend / len(along)
    steps = _STEP_PX * np.exp(1j * (rng.uniform(0, 2 * np.pi) + np.cumsum(turns)))
    start = complex(*(FIELD[0] / 2 + rng.random(2)))
    points = start + np.append(0, np.cumsum(steps))
    return DrawnTail(points, rng.uniform(5, 14), float(abs(turns).mean() / _STEP_PX))
