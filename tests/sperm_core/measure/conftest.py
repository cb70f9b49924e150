import pytest

from sperm_core.measure.measure import measure_sperm
from sperm_core.measure.settings import MeasureSettings


@pytest.fixture(scope="session")
def measure():
    def measure(sperm, shape=(3000, 3000), um_per_px=0.053, **settings):
        # Drawn masks are exact, so they have no margin to take off.
        exact = MeasureSettings(head_margin_um=0, **settings)
        return measure_sperm(sperm, shape, um_per_px, exact)

    return measure
