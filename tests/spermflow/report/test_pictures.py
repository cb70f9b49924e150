import io

import numpy as np
import pytest
from PIL import Image

from sperm_core.synthetic import SpermGeometry, draw_smear
from spermflow.report.pictures import draw_sperm, view_jpeg

ROW = {"defects": [], "centreline_x_px": None, "centreline_y_px": None}


def drawn(angle, um_per_px):
    side = round(50 / um_per_px)
    geometry = SpermGeometry(25, 25, angle, head_length_um=5, head_width_um=3, tail_length_um=12)
    return draw_smear([geometry], (side, side), um_per_px, seed=0)


@pytest.mark.parametrize(("angle", "um_per_px"), [(0.3, 0.1), (2.2, 0.2), (4.0, 0.04)])
def test_the_head_stands_upright_and_the_scale_bar_measures_it(angle, um_per_px):
    smear = drawn(angle, um_per_px)
    view = draw_sperm(smear.sperm[0], ROW, um_per_px).head
    grey = np.array(Image.open(io.BytesIO(view_jpeg(smear.image, view))).convert("L"))
    stained = grey < np.median(grey) - 25
    bar_um, bar_percent = view.scale_bar
    widths_um = stained.sum(axis=1) * bar_um / (bar_percent / 100 * len(grey))
    head = np.flatnonzero(widths_um > 1.2)
    assert widths_um.max() == pytest.approx(3, abs=0.3)
    assert len(head) / len(grey) * view.side_um == pytest.approx(4.7, abs=0.4)
    assert not stained[: head[0] - 10].any(), "something lies above the head"
    midpiece = np.flatnonzero(stained[head[-1] + 30])
    assert midpiece.mean() == pytest.approx(len(grey) / 2, abs=8)


def test_each_defect_is_numbered_on_its_part():
    defects = ["large_head", "round_head", "small_acrosome", "thick_midpiece", "short_tail"]
    picture = draw_sperm(drawn(1, 0.2).sperm[0], ROW | {"defects": defects}, 0.2)
    marks = {mark.part: mark for mark in picture.head.marks}
    numbers = {part: mark.numbers for part, mark in marks.items()}
    assert numbers == {"head": "1, 2", "acrosome": "3", "midpiece": "4"}
    assert marks["acrosome"].at[1] < marks["head"].at[1] < marks["midpiece"].at[1]
    assert [(mark.part, mark.numbers) for mark in picture.whole.marks] == [("tail", "5")]
