"""A mask that is no sperm gives nulls and a flag, never a crash or an invented number."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from sperm_core.base.columns import columns_of
from sperm_core.base.sperm import Part, Sperm
from sperm_core.measure.measurements import Measurements
from sperm_core.measure.settings import MeasureSettings
from sperm_core.synthetic import SpermGeometry

pytestmark = pytest.mark.filterwarnings("error")
COLUMNS = columns_of(Measurements)


def assert_plain_values(found):
    for column in COLUMNS:
        value = getattr(found, column.name)
        if value is None:
            assert column.null_when
        elif column.type in (tuple[float, ...], tuple[str, ...]):
            assert type(value) is tuple
            assert {type(item) for item in value} <= {column.type.__args__[0]}, column.name
            assert all(type(item) is str or math.isfinite(item) for item in value), column.name
        else:
            assert type(value) is column.type, column.name
            assert type(value) is str or math.isfinite(value), column.name


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 2)])
@pytest.mark.parametrize(
    ("part", "flag"),
    [
        (Part.VACUOLE, "degenerate_head"),
        (Part.NUCLEUS, "degenerate_head"),
        (Part.MIDPIECE, "degenerate_midpiece"),
        (Part.TAIL, "degenerate_tail"),
    ],
)
def test_a_speck_has_no_measurements(measure, size, part, flag):
    found = measure(Sperm(500, 500, np.full(size, part, np.uint8)))
    assert flag in found.flags
    known = {name for name, value in vars(found).items() if value is not None}
    assert known <= {"flags", "head_x_px", "head_y_px"}


def test_a_blob_of_tail_has_no_length(measure):
    parts = cv2.circle(np.zeros((120, 120), np.uint8), (60, 60), 50, int(Part.TAIL), -1)
    found = measure(Sperm.cropped(parts, 500, 500))
    assert found.flags == ("no_head", "no_midpiece", "tail_clumped")
    assert found.tail_visible_length_um is found.tail_width_um is None


def test_a_tail_that_ends_in_a_blob_has_no_whole_length(measure):
    parts = np.zeros((200, 700), np.uint8)
    cv2.line(parts, (10, 90), (600, 110), int(Part.TAIL), 8)
    cv2.circle(parts, (600, 110), 35, int(Part.TAIL), -1)
    found = measure(Sperm.cropped(parts, 500, 500))
    assert found.tail_length_um is None
    assert "tail_clumped" in found.flags


def scribble(rng):
    height, width = rng.integers(1, 160, 2)
    parts = np.zeros((height, width), np.uint8)
    for _ in range(rng.integers(1, 9)):
        part = int(rng.choice([1, 2, 3, 4, 4, 5, 5, 5]))
        corners = rng.integers(0, (width, height), (rng.integers(2, 6), 2), np.int32)
        match rng.integers(4):
            case 0:
                cv2.circle(
                    parts, corners[0].tolist(), int(rng.integers(30)), part, rng.choice([-1, 3])
                )
            case 1:
                parts[rng.random(parts.shape) < rng.choice([0.002, 0.5], p=[0.8, 0.2])] = part
            case _:
                cv2.polylines(parts, [corners], False, part, int(rng.integers(1, 12)))
    parts[0, 0] = parts[0, 0] or Part.TAIL * (not parts.any())
    return parts


def test_scribbles_give_plain_finite_values(measure):
    rng = np.random.default_rng(0)
    for _ in range(200):
        parts, margin = scribble(rng), int(rng.choice([0, 100]))
        shape = (parts.shape[0] + 2 * margin, parts.shape[1] + 2 * margin)
        um_per_px = float(rng.choice([0.02, 0.053, 0.2, 0.5]))
        assert_plain_values(measure(Sperm.cropped(parts, margin, margin), shape, um_per_px))


def test_a_whole_sperm_fills_every_column_and_keeps_its_own_flags(measure):
    sperm = SpermGeometry(10, 10, 0.5).rasterise((1200, 1200), 0.053)
    found = measure(replace(sperm, flags=("uncertain_tail",)))
    assert_plain_values(found)
    of_folded_tails = {"tail_loop_um", "tail_fold_gap_um"}
    assert {name for name, value in vars(found).items() if value is None} == of_folded_tails | {
        "tail_break_um"
    }
    assert found.flags == ("uncertain_tail",)


def test_shape_limits_must_be_in_order():
    with pytest.raises(ValidationError, match="head_min_ellipticity"):
        MeasureSettings(head_min_ellipticity=2.5)


def test_what_an_engine_says_it_cannot_see_is_null(measure):
    sperm = SpermGeometry(10, 10, 0.5, vacuole_diameter_um=0.8).rasterise((1000, 1200), 0.053)
    plain = vars(measure(sperm))

    def lost(flag):
        doubted = vars(measure(replace(sperm, flags=(flag,))))
        assert flag in doubted["flags"]
        return {name for name in plain if doubted[name] is None and plain[name] is not None}

    assert lost("tail_tip_unseen") == {"tail_length_um"}
    assert lost("midpiece_end_unseen") == {"midpiece_length_um"}
    inside_the_head = ("acrosome", "nucleus", "vacuole")
    assert lost("head_parts_unclear") == {n for n in plain if n.startswith(inside_the_head)}
