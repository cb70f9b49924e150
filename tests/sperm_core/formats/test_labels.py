import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Part
from sperm_core.formats.labelme import decode_labelme, encode_labelme
from sperm_core.formats.parsing import decode_mask
from sperm_core.synthetic import SpermGeometry

SHAPE = (60, 80)


def box(label, left, top, right, bottom, group_id=None):
    points = [[left, top], [right, top], [right, bottom], [left, bottom]]
    return {"label": label, "points": points, "group_id": group_id, "shape_type": "polygon"}


def decode(*shapes, **more):
    return decode_labelme(json.dumps({"shapes": shapes, **more}).encode(), "f.json", SHAPE)


def areas(labels):
    return [
        {p.name: int(one.mask(p).sum()) for p in Part if p in one.parts} for one in labels.sperm
    ]


def test_case_and_order_do_not_matter():
    labels = decode(box(" VACUOLE", 2, 2, 3, 3, 0), box("nucleus", 0, 0, 9, 9, 0))
    assert areas(labels) == [{"VACUOLE": 4, "NUCLEUS": 96}]
    assert labels.sperm[0].source == "labels"


@pytest.mark.parametrize("kind", ["rectangle", "oriented_rectangle", "rotation"])
def test_a_rectangle_may_have_four_points(kind):
    assert areas(decode(box("nucleus", 0, 0, 9, 4, 1) | {"shape_type": kind})) == [{"NUCLEUS": 50}]


@pytest.mark.parametrize("white", [1, 255])
def test_a_mask_shape_is_its_bitmap(white):
    ring, png = np.pad(np.zeros((2, 4), np.uint8), 2, constant_values=white), io.BytesIO()
    Image.fromarray(ring).save(png, "PNG")
    shape = {"label": "nucleus", "group_id": 1, "shape_type": "mask"}
    shape |= {"points": [[10.4, 20], [17.4, 25]], "mask": base64.b64encode(png.getvalue()).decode()}
    (sperm,) = decode(shape).sperm
    assert (sperm.left, sperm.top) == (10, 20)
    assert np.array_equal(sperm.mask(Part.NUCLEUS), ring > 0)
    with pytest.raises(InputError, match="mask of a 'nucleus' is damaged"):
        decode(shape | {"mask": None})


def test_remarks_are_kept_for_a_note():
    remarks = {"flags": {"abnormal": True, "normal": False}, "description": "two heads?"}
    assert decode(box("nucleus", 0, 0, 9, 9, 1) | remarks).remarks == ("two heads?", "abnormal")


def test_ungrouped_polygons_join_the_sperm_that_they_touch():
    labels = decode(
        box("tail", 21, 4, 40, 5),
        box("midpiece", 11, 4, 20, 5),
        box("nucleus", 0, 0, 9, 9, 1),
        box("nucleus", 0, 30, 9, 39, 2),
    )
    assert areas(labels) == [{"NUCLEUS": 100, "MIDPIECE": 20, "TAIL": 40}, {"NUCLEUS": 100}]
    assert labels.warnings == ()


@pytest.mark.parametrize(
    "loose", [box("tail", 50, 0, 60, 2), box("tail", 4, 9, 5, 30), box("nucleus", 9, 0, 19, 9)]
)
def test_one_that_belongs_to_no_single_sperm_is_reported(loose):
    labels = decode(box("nucleus", 0, 0, 9, 9, 1), box("nucleus", 0, 30, 9, 39, 2), loose)
    assert areas(labels) == [{"NUCLEUS": 100}] * 2
    assert "no group_id" in labels.warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"shapes": [], "imageWidth": 160, "imageHeight": 120}, "160x120"),
        ({"shapes": [box("neck", 0, 0, 5, 5, 1)]}, "'neck' is not a part"),
        ({"shapes": [box("tail", 0, 0, 5, 5)]}, "no polygon has a group_id"),
        ({"shapes": [box("tail", 0, 0, 5, 5, 1) | {"shape_type": "linestrip"}]}, "linestrip"),
        ({"shapes": [box("tail", 0, 0, 5, 1e30, 1)]}, "shapes.0.points"),
        ([], "not a LabelMe file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, cause):
    with pytest.raises(InputError, match=rf"f\.json.*{cause}"):
        decode_labelme(json.dumps(content).encode(), "f.json", SHAPE)


def test_exported_polygons_keep_a_loop_open_and_an_unedited_mask_exact():
    loop = SpermGeometry(
        4, 4, 0.3, vacuole_diameter_um=0.8, tail_length_um=28, tail_curvature_per_um=(0, 0.4, 0.2)
    )
    shape = (500, 500)
    sperm = loop.rasterise(shape, 0.053)
    data = encode_labelme([sperm], shape, "f.png", "digest", corrected=False)

    exact = decode_labelme(data, "f.json", shape)
    assert not exact.by_person
    assert np.array_equal(exact.sperm[0].parts, sperm.parts)

    bare = json.dumps({"shapes": json.loads(data)["shapes"]}).encode()
    (drawn,) = decode_labelme(bare, "f.json", shape).sperm
    for part in Part:
        assert drawn.mask(part).sum() == pytest.approx(sperm.mask(part).sum(), rel=0.04), part


def png(array):
    file = io.BytesIO()
    Image.fromarray(array.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def test_a_mask_saved_as_rgb_is_the_same_mask():
    mask = np.arange(60 * 80).reshape(SHAPE) % 6
    assert np.array_equal(decode_mask(png(np.dstack([mask] * 3)), "f-1.png", SHAPE).parts, mask)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (png(np.ones((9, 9))), "9x9 px"),
        (png(np.full(SHAPE, 255)), "255"),
        (png(np.ones((*SHAPE, 3)) * [1, 2, 3]), "colour"),
        (b"text", "not a readable PNG"),
    ],
    ids=["size", "value", "colour", "text"],
)
def test_a_bad_mask_is_named_with_the_cause(content, cause):
    with pytest.raises(InputError, match=rf"f-1\.png.*{cause}"):
        decode_mask(content, "f-1.png", SHAPE)
