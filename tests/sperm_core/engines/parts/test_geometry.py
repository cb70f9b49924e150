"""Drawing and sampling, against their definitions."""

import numpy as np
import pytest

from sperm_core.base.segmentation import Segmentation
from sperm_core.geometry.canvas import Canvas
from sperm_core.geometry.sampling import interpolate


@pytest.mark.parametrize("most_radius", [0.3, 6])
def test_discs_are_the_pixels_within_reach_and_the_nearest_each_once(most_radius):
    rng = np.random.default_rng(0)
    canvas = Canvas(Segmentation(np.zeros((1, 40, 50)), (40, 50), 1.0), 0, 0, (40, 50))
    points = rng.uniform(-5, 55, 60) + 1j * rng.uniform(-5, 45, 60)
    radius = rng.uniform(0, most_radius, 60)
    pixels = (np.arange(50) + 1j * np.arange(40)[:, None])[..., None]
    expected = ((abs(pixels - points) <= radius) | (pixels == np.rint(points))).any(axis=2)
    assert np.array_equal(canvas.discs(points, radius), np.flatnonzero(expected))


@pytest.mark.parametrize(
    ("point", "expected"), [(39_000.25 + 1.5j, 39_015.25), (-9 - 9j, 0), (50_000 + 9j, 40_019)]
)
def test_a_very_long_map_is_read_between_its_pixels_and_beyond_its_edges(point, expected):
    ramp = np.add.outer([0, 10, 20], np.arange(40_000)).astype(np.float32)
    assert interpolate(ramp, np.array([point / 2]), 0.5) == pytest.approx([expected], abs=0.01)
