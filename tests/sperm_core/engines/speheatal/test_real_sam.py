"""The whole engine with the published ViT-B, which is downloaded on first use."""

import numpy as np
import pytest

import sperm_core
from sperm_core.base.errors import InputError
from sperm_core.formats.parsing import group_masks, read_masks
from sperm_core.metrics.parsing import ScoredField, score_fields

FIELD, SHAPE = "Image__2023-04-28__22-06-26", (1024, 1280)


def test_sam_and_con2dis_find_the_sperm_of_a_real_field(data):
    folder = data / "parsing" / "train"
    truth = read_masks(group_masks((folder / "parsing").iterdir())[FIELD], SHAPE)
    image = folder / "images" / f"{FIELD}.jpg"
    field = sperm_core.analyse(image, 0.053, device="cpu", engine="speheatal")

    scores = score_fields([ScoredField(truth, field.sperm, SHAPE)])
    assert scores["n_predicted"] == scores["n_truth"] == 6
    assert scores["whole_iou_all"] > 65, "the heads alone give about 35"
    assert scores["iou_acrosome"] > 64
    assert scores["iou_nucleus"] > 85
    assert field.summary.n_assessed >= 4


@pytest.mark.parametrize(
    ("colour", "um_per_px", "cause"),
    [(200, 0.1, "is grey"), ((200, 200, 220), 0.5, "smaller fields")],
)
def test_a_field_that_cannot_be_analysed_fails_and_is_not_an_empty_one(colour, um_per_px, cause):
    with pytest.raises(InputError, match=cause):
        sperm_core.analyse(np.full((900, 900, 3), colour, np.uint8), um_per_px, engine="speheatal")
