import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from sperm_core.metrics.agreement import agreement


def readers(n_sperm, random):
    """Each errs on 4% of the sperm, of which 10% are normal."""
    is_normal = random.random(n_sperm) < 0.1
    return is_normal ^ (random.random((2, n_sperm)) < 0.04)


def test_kappa_and_bias():
    a, b = readers(500, np.random.default_rng(0))
    found = agreement(a, b)
    assert found.kappa == pytest.approx(cohen_kappa_score(a, b))
    assert found.bias == pytest.approx(100 * (a.mean() - b.mean()))
    assert found.n_differ == np.count_nonzero(a != b)


def test_the_intervals_hold_with_few_normal_sperm():
    random = np.random.default_rng(0)
    kappa = cohen_kappa_score(*readers(200_000, random))
    found = [agreement(*readers(60, random)) for _ in range(200)]
    assert 0.91 < np.mean([each.kappa_low <= kappa <= each.kappa_high for each in found]) < 0.99
    assert 0.91 < np.mean([each.bias_low <= 0 <= each.bias_high for each in found]) < 0.99


def test_readers_who_call_nothing_normal_have_no_kappa():
    assert agreement([False] * 9, [False] * 9).kappa is None
    assert agreement([False] * 9, [True] + [False] * 8).kappa == pytest.approx(0)
