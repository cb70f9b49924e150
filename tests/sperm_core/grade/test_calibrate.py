"""A made-up lenient lab, whose readers pass any head up to 2.2 times as long as it is wide."""

import json
from dataclasses import replace

import numpy as np
import pytest

from sperm_core.base.errors import InputError
from sperm_core.grade.calibration import read_calibration
from sperm_core.grade.grade import grade_calibrated
from sperm_core.grade.readers.calibrate import (
    check_enough,
    cross_validated,
    fit_calibration,
    readings_of,
)
from sperm_core.grade.readers.stopping import MIN_SEEN, StoppingRule
from sperm_core.grade.score import shipped_score
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measure import measure_sperm
from sperm_core.measure.settings import MeasureSettings
from sperm_core.metrics.agreement import agreement
from sperm_core.synthetic import SpermGeometry

DEFAULT = GradeSettings()
FIELD, UM_PER_PX = (400, 1200), 0.053
NORMAL = measure_sperm(
    SpermGeometry(8, 10, 0).rasterise(FIELD, UM_PER_PX), FIELD, UM_PER_PX, MeasureSettings()
)


def lenient_lab(n_sperm, seed):
    """Give sperm and their verdicts. Every tenth has a short tail."""
    ellipticity = np.random.default_rng(seed).uniform(1.5, 2.6, n_sperm)
    has_tail = np.arange(n_sperm) % 10 > 0
    sperm = [
        replace(NORMAL, head_ellipticity=ratio, tail_length_um=45.0 if is_long else 9.0)
        for ratio, is_long in zip(ellipticity, has_tail, strict=True)
    ]
    return sperm, has_tail & (ellipticity < 2.2)


def passed(sperm, calibration, settings=DEFAULT):
    return np.array(
        [grade.is_normal for grade in grade_calibrated(sperm, settings, calibration)[0]]
    )


@pytest.fixture(scope="module")
def calibration():
    return fit_calibration(readings_of(*lenient_lab(200, seed=0), DEFAULT), shipped_score())


def test_it_learns_the_labs_cut_off_and_leaves_the_tail_a_rule(calibration):
    sperm, is_normal = lenient_lab(300, seed=1)
    assert np.mean(passed(sperm, None) == is_normal) < 0.85
    assert np.mean(passed(sperm, calibration) == is_normal) > 0.95
    assert calibration.rules_off == ("head_max_ellipticity",)
    grades, _ = grade_calibrated(sperm, DEFAULT, calibration)
    assert all("short_tail" in grade.defects for grade in grades[::10])


def test_a_limit_that_the_user_sets_still_holds(calibration):
    sperm, _ = lenient_lab(100, seed=1)
    is_long = np.array([cell.head_ellipticity > 1.9 for cell in sperm])
    assert passed(sperm, calibration)[is_long].any()
    assert not passed(sperm, calibration, GradeSettings(head_max_ellipticity=1.9))[is_long].any()


def test_a_limit_that_is_off_still_names_the_defect_of_a_head_that_fails(calibration):
    sperm = [replace(NORMAL, head_ellipticity=ratio) for ratio in (2.05, 2.5)]
    grades, _ = grade_calibrated(sperm, DEFAULT, calibration)
    assert [grade.defects for grade in grades] == [(), ("tapered_head",)]


def test_a_file_with_terms_that_the_default_score_no_longer_has_still_grades(tmp_path):
    terms = [
        {"defect": defect, "quantity": quantity, "side": 1, "knots": [knot], "spread": 0.1}
        | {"weights": [1.0], "usual_excess": [0.05]}
        for defect, quantity, knot in (
            ("pyriform_head", "head_base_width", 0.48),
            ("amorphous_head", "head_rear_width", 0.94),
            ("thick_midpiece", "midpiece_relative_width", 0.23),
            ("asymmetric_insertion", "midpiece_relative_offset", 0.1),
            ("irregular_midpiece", "midpiece_relative_length", 1.4),
        )
    ]
    counts = {"spermflow_calibration": 1, "n_sperm": 300, "n_normal": 90, "rules_off": []}
    file = tmp_path / "lab.json"
    file.write_text(json.dumps(counts | {"score": {"terms": terms, "allowance": 0.7}}))
    sperm = [NORMAL, replace(NORMAL, midpiece_length_um=6.0)]
    grades, _ = grade_calibrated(sperm, DEFAULT, read_calibration(file))
    assert [grade.defects for grade in grades] == [(), ("borderline_midpiece",)]


def test_cross_validation_finds_nothing_in_verdicts_by_lot():
    sperm, is_normal = lenient_lab(200, seed=0)
    by_lot = np.random.default_rng(0).permutation(is_normal)
    found = [
        cross_validated(readings_of(sperm, said, DEFAULT), shipped_score())
        for said in (is_normal, by_lot)
    ]
    assert np.mean(found[0] == is_normal) > 0.93
    assert agreement(found[1], by_lot).kappa_low < 0


@pytest.mark.parametrize(
    ("n_sperm", "n_normal", "advice"),
    [
        (60, 30, "Read about 40 more."),
        (200, 10, "Read about 100 more, to find 5 more normal ones."),
        (200, 190, "to find 5 more abnormal ones."),
    ],
)
def test_too_few_readings_are_refused_with_the_number_to_add(n_sperm, n_normal, advice):
    readings = readings_of(lenient_lab(n_sperm, 0)[0], np.arange(n_sperm) < n_normal, DEFAULT)
    with pytest.raises(InputError, match=advice):
        check_enough(readings)


def test_the_file(calibration, tmp_path):
    file, text = tmp_path / "lab.json", calibration.model_dump_json(indent=2)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert read_calibration(file).id == calibration.id
    for damaged in (text[:-9], text.replace("head_taper", "head_glow"), "{}"):
        file.write_text(damaged)
        with pytest.raises(InputError, match="not a calibration"):
            read_calibration(file)


@pytest.mark.parametrize("leniency", [0, 3])
def test_a_reviewer_may_stop_when_few_normal_sperm_are_left(leniency):
    random, seen, found = np.random.default_rng(0), [], []
    for _ in range(10):
        log_odds = np.sort(random.normal(-8, 4, 300))[::-1]
        is_normal = random.logistic(log_odds + leniency) > 0
        rule = StoppingRule(1 / (1 + np.exp(-log_odds)))
        seen.append(next(n for n in range(301) if rule.may_stop(np.arange(300) < n, is_normal)))
        found.append(is_normal[: seen[-1]].sum() / is_normal.sum())
    assert min(seen) >= MIN_SEEN
    assert np.mean(seen) < 120
    assert np.mean(found) > 0.95
