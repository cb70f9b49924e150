"""Making a real midpiece longer or shorter.

Nearly all labelled midpieces are 4 to 5 µm long. Taught on those alone, a network ends each one
there, whatever the picture shows.
"""

from dataclasses import dataclass

import numpy as np

_KEPT_PX = 6
"""At each end. The neck and the step down to the tail keep their own look."""


@dataclass(frozen=True)
class Stretch:
    """A band across the field, made wider or narrower. Points are x + iy."""

    start: complex = 0
    direction: complex = 1
    length_px: float = 1
    factor: float = 1

    @classmethod
    def random(cls, neck: complex, end: complex, rng: np.random.Generator) -> "Stretch":
        length_px = abs(end - neck) - 2 * _KEPT_PX
        if length_px <= 0:
            return cls()
        direction = (end - neck) / abs(end - neck)
        factor = rng.uniform(0.25, 0.7) if rng.random() < 0.3 else rng.uniform(1.3, 3.8)
        return cls(neck + _KEPT_PX * direction, direction, length_px, factor)

    def apply(self, points: np.ndarray) -> np.ndarray:
        return self._moved(points, self.length_px, self.factor)

    def undo(self, points: np.ndarray) -> np.ndarray:
        return self._moved(points, self.length_px * self.factor, 1 / self.factor)

    def _moved(self, points: np.ndarray, length_px: float, factor: float) -> np.ndarray:
        within = ((points - self.start) / self.direction).real.clip(0, length_px)
        return points + (factor - 1) * within * self.direction
