import numpy as np
import pytest

from sperm_core.base.sperm import HEAD, Part
from sperm_core.synthetic import SpermGeometry, draw_smear, random_smear


def test_masks_have_the_areas_of_their_geometry():
    one = SpermGeometry(6, 10, 0.3, tail_length_um=20, tail_curvature_per_um=(0.05,))
    sperm = one.rasterise((600, 600), 0.05)

    def area(*parts):
        return sperm.mask(*parts).sum() * 0.05**2

    assert area(*HEAD) == pytest.approx(np.pi / 4 * 4.6 * 2.8, rel=0.01)
    assert area(Part.TAIL) == pytest.approx(20 * 0.48 * 5 / 6, rel=0.01)


def test_a_constant_curvature_draws_a_circle():
    half_turn = SpermGeometry(0, 0, 0, tail_length_um=5 * np.pi, tail_curvature_per_um=(0.2,))
    assert half_turn.flagellum()[0][-1] == pytest.approx([2.3 + 4, 10], abs=0.05)


def test_smears_are_seeded_and_their_tails_cross():
    smear = random_smear(4, n_sperm=8, shape=(300, 400), um_per_px=0.12)
    again = random_smear(4, n_sperm=8, shape=(300, 400), um_per_px=0.12)
    assert np.array_equal(smear.image, again.image)
    assert sum(one.in_field((300, 400)) == Part.TAIL for one in smear.sperm).max() >= 2


def test_dye_clumps_are_dark_but_not_labelled():
    clean, dirty = (draw_smear([], (200, 200), 0.1, n_clumps) for n_clumps in (0, 5))
    assert dirty.image.min() < 150 < clean.image.min()
    assert dirty.sperm == []
