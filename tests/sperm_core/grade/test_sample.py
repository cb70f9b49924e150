import pytest
from scipy.stats import binomtest, chi2_contingency

from sperm_core.grade.sample import Replicate, pool, replicates_agree


def slide(name, n_normal, n_assessed, **odd):
    usual = {"has_figure": True, "is_duplicate": False, "analysis_id": "one"}
    return Replicate(name, n_normal, n_assessed, **usual | odd)


def test_the_manuals_worked_example():
    sample = pool([slide("a", 42, 200), slide("b", 36, 200)])
    assert (sample.percent_normal, sample.replicates_agree, sample.n_more_needed) == (19.5, True, 0)
    interval = binomtest(78, 400).proportion_ci()
    assert sample.percent_normal_low == pytest.approx(100 * interval.low)
    assert sample.percent_normal_high == pytest.approx(100 * interval.high)


def test_counts_are_added_and_not_averaged():
    sample = pool([slide("a", 10, 20), slide("b", 0, 80)])
    assert (sample.percent_normal, sample.n_more_needed) == (10, 100)
    assert sample.flags == ("replicates_disagree",)


@pytest.mark.parametrize("n_assessed", [50, 200])
def test_two_replicates_agree_within_196_standard_errors(n_assessed):
    for n_normal in range(1, 30):
        share = (8 + n_normal) / (200 + n_assessed)
        error = (share * (1 - share) * (1 / 200 + 1 / n_assessed)) ** 0.5
        expected = abs(8 / 200 - n_normal / n_assessed) <= 1.96 * error
        assert replicates_agree([(8, 200), (n_normal, n_assessed)]) == expected


def test_one_three_and_no_normal_sperm():
    assert replicates_agree([(8, 200)]) is None
    assert replicates_agree([(0, 200), (0, 100)]) is True
    for third in range(30):
        counts = [(8, 200), (10, 200), (third, 150)]
        test = chi2_contingency([(normal, total - normal) for normal, total in counts])
        assert replicates_agree(counts) == (test.pvalue >= 0.05)


def test_a_duplicate_or_a_withheld_figure_adds_nothing():
    copy, poor = slide("copy", 8, 100, is_duplicate=True), slide("poor", 0, 50, has_figure=False)
    sample = pool([slide("a", 8, 100), copy, poor])
    assert (sample.n_slides, sample.n_assessed, sample.replicates_agree) == (2, 100, None)
    assert sample.flags == ("slides_left_out",)
    assert pool([copy]).flags == ("only_duplicates",)
    assert (pool([poor]).percent_normal, pool([poor]).n_more_needed) == (None, 200)


def test_slides_of_two_analyses_give_no_figure():
    sample = pool([slide("a", 8, 100), slide("b", 8, 100, analysis_id="another")])
    assert (sample.percent_normal, sample.flags) == (None, ("mixed_analyses",))


def test_a_sample_says_if_only_some_slides_were_reviewed():
    reviewed = slide("a", 8, 100, is_reviewed=True)
    assert pool([reviewed, slide("b", 8, 100)]).flags == ("partly_reviewed",)
    assert pool([reviewed, reviewed._replace(slide_id="b")]).flags == ()
