import numpy as np

from sperm_core.base.sperm import Sperm
from sperm_core.metrics.parsing import ScoredField, score_fields

SHAPE = (10, 10)


def bar(row, length, confidence=1.0):
    return Sperm(row, 0, np.full((1, length), 3, np.uint8), confidence)


def test_half_a_sperm_and_a_missed_one():
    scores = score_fields([ScoredField([bar(0, 10), bar(5, 10)], [bar(0, 5)], SHAPE)])
    assert (scores["whole_iou"], scores["whole_dice"], scores["whole_iou_all"]) == (50, 66.7, 25)
    assert scores["miou"] == round(100 * (5 / 20 + 80 / 95) / 2, 1)
    # Its mean IoU is (5/10 + 90/95) / 2 = 0.72: found at seven thresholds of nine.
    assert (scores["ap_50"], scores["ap_vol"]) == (50, round(50 * 7 / 9, 1))
    assert scores["pcp_50"] == 0


def test_a_false_sperm_costs_precision_only_if_it_is_the_more_confident():
    def ap_50(confidence):
        real = ScoredField([bar(0, 10)], [bar(0, 10, 0.5)], SHAPE)
        return score_fields([real, ScoredField([], [bar(3, 4, confidence)], SHAPE)])["ap_50"]

    assert (ap_50(0.1), ap_50(0.9)) == (100, 50)
