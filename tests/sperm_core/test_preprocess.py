import numpy as np
import pytest

from sperm_core.preprocess.illumination import optical_density
from sperm_core.preprocess.preprocess import preprocess
from sperm_core.preprocess.settings import PreprocessSettings


def test_uneven_light_is_removed_and_stain_is_kept():
    light = np.linspace(170, 230, 600)[None, :, None] * np.ones((400, 1, 3))
    light[:40, 280:320] /= 2
    image = light.round().astype(np.uint8)
    density = optical_density(image, preprocess(image, 0.1, PreprocessSettings()).glass)
    assert abs(density[100:, 100:500]).max() < 0.01
    assert density[20, 300] == pytest.approx(np.log(2), abs=0.03)


@pytest.mark.parametrize(
    ("level", "flags"), [(30, ("underexposed",)), (200, ()), (255, ("overexposed",))]
)
def test_exposure_is_flagged(level, flags):
    image = np.full((50, 50, 3), level, np.uint8)
    assert preprocess(image, 0.1, PreprocessSettings()).flags == flags
