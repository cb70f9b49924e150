"""One drawn field, as other microscopes would show it."""

import cv2
import numpy as np
import pytest

import sperm_core
from sperm_core.preprocess.preprocess import preprocess
from sperm_core.preprocess.settings import PreprocessSettings
from sperm_core.synthetic import SpermGeometry, draw_smear

UM_PER_PX, SHAPE = 0.106, (352, 480)
IMAGE = draw_smear([SpermGeometry(16, 16, 0.2, tail_length_um=26)], SHAPE, UM_PER_PX).image
ROWS, COLUMNS = np.indices(SHAPE)


def only_sperm(image, um_per_px=UM_PER_PX):
    found = sperm_core.analyse(np.clip(image, 0, 255).round().astype(np.uint8), um_per_px)
    (sperm,), (grade,) = found.measurements, found.grades
    return sperm, grade, found


def stained(strength):
    glass = np.median(IMAGE, axis=(0, 1))
    return glass * (IMAGE / glass) ** strength


@pytest.mark.parametrize(
    ("image", "um_per_px"),
    [
        (IMAGE[::-1], UM_PER_PX),
        (IMAGE.transpose(1, 0, 2), UM_PER_PX),
        (stained(0.6), UM_PER_PX),
        (stained(np.array([1.5, 0.7, 3])), UM_PER_PX),
        (cv2.GaussianBlur(IMAGE, (0, 0), 1.4), UM_PER_PX),
        (cv2.resize(IMAGE, None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA), UM_PER_PX / 0.75),
    ],
    ids=["mirrored", "transposed", "pale", "recoloured", "soft", "coarse"],
)
def test_a_head_measures_as_it_was_drawn_in_any_look(image, um_per_px):
    sperm, grade, _ = only_sperm(image, um_per_px)
    assert sperm.head_ellipticity == pytest.approx(4.6 / 2.8, abs=0.05)
    assert sperm.acrosome_fraction == pytest.approx(0.475, abs=0.03)
    assert grade.is_normal


def through_eyepiece():
    radius = np.hypot(ROWS - 176, COLUMNS - 170) / 165
    return IMAGE * ((1 - 0.3 * radius**2) * np.clip((1 - radius) / 0.06, 0, 1))[..., None] + 2


@pytest.mark.parametrize(
    "image",
    [
        through_eyepiece(),
        *(np.where((COLUMNS > 330)[..., None], fill, IMAGE) for fill in (0, 128, 255)),
    ],
    ids=["eyepiece", "black", "grey", "white"],
)
def test_a_tail_that_runs_into_the_unlit_part_has_no_length_and_is_not_short(image):
    sperm, grade, found = only_sperm(image)
    assert "tail_leaves_field" in sperm.flags
    assert sperm.tail_length_um is None
    assert 8 < sperm.tail_visible_length_um < 14
    assert (grade.is_normal, found.flags) == (True, ())


def test_a_head_that_the_unlit_part_cuts_is_out_of_view():
    _, grade, _ = only_sperm(np.where((COLUMNS < 140)[..., None], 0, IMAGE))
    assert grade.ungraded_reason == "head_out_of_view"


def test_a_black_head_at_the_edge_is_not_taken_for_an_unlit_part():
    image = cv2.ellipse(IMAGE.copy(), (0, 100), (20, 28), 0, 0, 360, (5, 5, 5), -1)
    assert preprocess(image, UM_PER_PX, PreprocessSettings()).lit is None


def captioned(image):
    image = cv2.rectangle(image.copy(), (340, 320), (434, 328), (0, 0, 0), -1)
    cv2.putText(image, "10 um", (345, 310), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (0, 0, 0), 2)
    cv2.putText(image, "Shot on Q9", (15, 330), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (255, 255, 255), 3)
    return image


def test_a_scale_bar_and_a_watermark_are_not_sperm():
    assert only_sperm(captioned(IMAGE))[1].is_normal


@pytest.mark.parametrize(
    ("flag", "image", "um_per_px"),
    [
        ("out_of_focus", cv2.GaussianBlur(IMAGE, (0, 0), 3.5), UM_PER_PX),
        ("out_of_focus", captioned(cv2.GaussianBlur(IMAGE, (0, 0), 3.5)), UM_PER_PX),
        ("overexposed", IMAGE * np.array([1, 1.3, 1]), UM_PER_PX),
        ("overexposed", IMAGE * np.array([1.3, 1, 1.3]), UM_PER_PX),
        ("underexposed", IMAGE * 0.2, UM_PER_PX),
        ("coarse_pixels", cv2.resize(IMAGE, (160, 117), interpolation=cv2.INTER_AREA), 0.318),
    ],
    ids=[
        "blurred",
        "blurred, with sharp text",
        "green clipped",
        "red and blue clipped",
        "dark",
        "coarse",
    ],
)
def test_a_poor_image_is_measured_but_gives_no_figure(flag, image, um_per_px):
    sperm, grade, found = only_sperm(image, um_per_px)
    assert flag in found.flags
    assert sperm.head_length_um == pytest.approx(4.6, abs=0.6)
    assert (grade.ungraded_reason, grade.is_normal) == ("poor_image", None)
    assert found.summary.percent_normal is None
    assert "poor_image" in found.summary.flags
