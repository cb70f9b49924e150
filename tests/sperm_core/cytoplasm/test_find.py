"""The shipped network on drawn sperm, given masks that are right but for their cytoplasm."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import FLAGELLUM, HEAD, Part, Sperm
from sperm_core.cytoplasm.find import with_cytoplasm
from sperm_core.measure.measure import measure_sperm
from sperm_core.measure.settings import MeasureSettings
from sperm_core.preprocess.illumination import estimate_glass
from sperm_core.synthetic import SpermGeometry, draw_smear

UM_PER_PX, SHAPE = 0.1, (320, 320)
PLAIN = SpermGeometry(8, 16, 0, tail_length_um=14)
SWOLLEN = replace(PLAIN, cytoplasm_diameter_um=2.8, cytoplasm_at_um=1.5)
DROPLET_UM2, HEAD_UM2 = np.pi * 1.4**2, np.pi * 2.3 * 1.4


def found(image, masks, um_per_px=UM_PER_PX):
    field = StainedField(image, estimate_glass(image, um_per_px), um_per_px)
    return [
        measure_sperm(sperm, image.shape[:2], um_per_px, MeasureSettings())
        for sperm in with_cytoplasm([mask.without_cytoplasm() for mask in masks], field)
    ]


def stained(image, where, density):
    soft = cv2.GaussianBlur(where.astype(np.float32), (0, 0), 1)
    return (image * np.exp(-density * soft)[..., None]).astype(np.uint8)


@pytest.mark.parametrize(
    ("um_per_px", "heading", "blur_um", "strength"),
    [(0.1, 0, 0, 1), (0.053, 0.7, 0, 1), (0.19, 4, 0, 1), (0.1, 2, 0.2, 1), (0.1, 5, 0, 0.5)],
)
def test_a_droplet_has_its_drawn_area_in_any_picture(um_per_px, heading, blur_um, strength):
    shape = (round(32 / um_per_px),) * 2
    smear = draw_smear([replace(SWOLLEN, head_x_um=16, heading=heading)], shape, um_per_px)
    glass = np.median(smear.image, axis=(0, 1))
    image = (glass * (smear.image / glass) ** strength).astype(np.uint8)
    if blur_um:
        image = cv2.GaussianBlur(image, (0, 0), blur_um / um_per_px)
    (sperm,) = found(image, smear.sperm, um_per_px)
    assert sperm.cytoplasm_area_um2 == pytest.approx(DROPLET_UM2, rel=0.15)


def test_the_mirror_image_has_the_same_area():
    smear = draw_smear([replace(SWOLLEN, heading=0.4, neck_bend=0.5)], SHAPE, UM_PER_PX)
    mirrored = Sperm.cropped(smear.sperm[0].in_field(SHAPE)[::-1])
    (sperm,), (twin,) = found(smear.image, smear.sperm), found(smear.image[::-1].copy(), [mirrored])
    assert twin.cytoplasm_area_um2 == pytest.approx(sperm.cytoplasm_area_um2, rel=0.03)
    assert sperm.cytoplasm_area_um2 > HEAD_UM2 / 3


@pytest.mark.parametrize(
    "spots",
    [
        pytest.param([(130, 176, 13)], id="touching debris"),
        pytest.param([(112, 156, 3), (121, 163, 4), (128, 154, 3), (135, 165, 3)], id="specks"),
        pytest.param([(150, 150, 50)], id="haze"),
    ],
)
def test_other_stain_at_the_neck_is_no_cytoplasm(spots):
    smear, where = draw_smear([PLAIN], SHAPE, UM_PER_PX), np.zeros(SHAPE, np.uint8)
    for x, y, radius in spots:
        cv2.circle(where, (x, y), radius, 1, cv2.FILLED)
    (sperm,) = found(stained(smear.image, where, 0.25), smear.sperm)
    assert sperm.cytoplasm_area_um2 == 0


def test_a_thick_midpiece_is_no_cytoplasm():
    smear = draw_smear([replace(PLAIN, midpiece_width_um=1.15)], SHAPE, UM_PER_PX)
    assert found(smear.image, smear.sperm)[0].cytoplasm_area_um2 == 0


def test_a_head_that_lies_on_another_neck_stays_a_sperm():
    other = SpermGeometry(12.3, 16.4, 1.4, tail_length_um=6)
    smear = draw_smear([PLAIN, other], SHAPE, UM_PER_PX)
    assert [sperm.cytoplasm_area_um2 for sperm in found(smear.image, smear.sperm)] == [0, 0]


def test_a_head_with_an_acrosome_is_no_droplet_though_it_has_no_tail():
    smear = draw_smear([SWOLLEN], SHAPE, UM_PER_PX)
    parts = cv2.circle(np.zeros(SHAPE, np.uint8), (118, 160), 14, int(Part.NUCLEUS), cv2.FILLED)
    parts[:156][parts[:156] > 0] = Part.ACROSOME
    assert (
        len(found(stained(smear.image, parts > 0, 0.7), [*smear.sperm, Sperm.cropped(parts)])) == 2
    )


@pytest.mark.parametrize("mistake", ["the rear of the head", "a second head"])
def test_a_dark_droplet_is_cytoplasm_though_the_engine_drew_it_as(mistake):
    smear = draw_smear([SWOLLEN], SHAPE, UM_PER_PX)
    (true,) = smear.sperm
    droplet = cv2.circle(np.zeros(SHAPE, np.uint8), (118, 160), 14, 1, cv2.FILLED) > 0
    head, flagellum = (
        replace(true, parts=true.parts * true.mask(*parts)).in_field(SHAPE)
        for parts in (HEAD, FLAGELLUM)
    )
    rest = np.where(droplet, Part.NUCLEUS, flagellum) * (head == 0)
    masks = [head, rest] if mistake == "a second head" else [head + rest]
    (sperm,) = found(stained(smear.image, droplet, 0.7), map(Sperm.cropped, masks))
    assert sperm.cytoplasm_area_um2 == pytest.approx(DROPLET_UM2, rel=0.2)
    assert sperm.head_area_um2 == pytest.approx(HEAD_UM2, rel=0.1)
    assert sperm.midpiece_width_um
    assert sperm.tail_length_um == pytest.approx(14, rel=0.1)


@pytest.mark.parametrize("x_um", [0.2, 29.0, 31.8])
def test_a_sperm_on_the_border_keeps_its_mask(x_um):
    smear = draw_smear([replace(SWOLLEN, head_x_um=x_um)], SHAPE, UM_PER_PX)
    (sperm,) = found(smear.image, smear.sperm)
    assert sperm.head_x_px == pytest.approx(x_um / UM_PER_PX, abs=12)
