"""Turning, mirroring or rescaling a sperm leaves its measurements within the stated errors."""

from dataclasses import replace

import numpy as np
import pytest

from sperm_core.base.sperm import Sperm
from sperm_core.synthetic import random_geometry

UM_PER_PX, FIELD_UM = 0.053, 110
MEAN_RELATIVE_ERRORS = {
    "head_length_um": 0.01,
    "head_width_um": 0.01,
    "head_area_um2": 0.01,
    "head_perimeter_um": 0.01,
    "acrosome_area_um2": 0.02,
    "midpiece_length_um": 0.01,
    "midpiece_width_um": 0.03,
    "tail_length_um": 0.01,
    "tail_width_um": 0.03,
    "tail_mean_curvature_per_um": 0.05,
}


def draw(geometry, um_per_px=UM_PER_PX):
    return geometry.rasterise((int(FIELD_UM / um_per_px),) * 2, um_per_px), um_per_px


def turned(geometry, _sperm, rng):
    return draw(replace(geometry, heading=rng.uniform(0, 2 * np.pi)))


def quarter_turned(_geometry, sperm, _rng):
    return Sperm.cropped(np.rot90(sperm.parts), 100, 100), UM_PER_PX


def mirrored(_geometry, sperm, _rng):
    return Sperm.cropped(sperm.parts[:, ::-1], 100, 100), UM_PER_PX


def rescaled(geometry, _sperm, rng):
    return draw(geometry, rng.uniform(0.035, 0.09))


@pytest.fixture(scope="module")
def originals(measure):
    rng = np.random.default_rng(3)
    geometries = [random_geometry(rng, FIELD_UM / 2, FIELD_UM / 2) for _ in range(10)]
    return [(geometry, sperm := draw(geometry)[0], measure(sperm)) for geometry in geometries]


@pytest.mark.parametrize("change", [turned, quarter_turned, mirrored, rescaled])
def test_measurements_do_not_change(measure, originals, change):
    rng = np.random.default_rng(4)
    pairs = []
    for geometry, sperm, before in originals:
        changed, um_per_px = change(geometry, sperm, rng)
        pairs.append((before, measure(changed, (4000, 4000), um_per_px)))
    for name, limit in MEAN_RELATIVE_ERRORS.items():
        assert np.mean([abs(getattr(b, name) / getattr(a, name) - 1) for a, b in pairs]) < limit, (
            name
        )
    for name in ("head_midpiece_angle_deg", "tail_max_angle_deg"):
        assert np.mean([abs(getattr(b, name) - getattr(a, name)) for a, b in pairs]) < 2, name
    assert all((a.vacuole_count, a.flags) == (b.vacuole_count, b.flags) for a, b in pairs)


def test_whole_sperm_match_their_geometry(originals):
    for geometry, _, found in originals:
        assert found.tail_length_um == pytest.approx(geometry.tail_length_um, rel=0.01)
        assert found.tail_width_um == pytest.approx(geometry.tail_width_um * 5 / 6, rel=0.03)
        assert found.flags == ()
