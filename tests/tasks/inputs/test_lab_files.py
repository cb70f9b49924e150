"""Sample sheets, metadata, pages and overlapping fields, through a whole run."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from sperm_core.synthetic import SpermGeometry, draw_smear
from tests.support import UM_PER_PX, rows, small_smear, write_slide


def write_ome(file, seed, um_per_px):
    file.parent.mkdir(exist_ok=True)
    sizes = {"PhysicalSizeX": um_per_px, "PhysicalSizeY": um_per_px}
    tifffile.imwrite(file, small_smear(seed).image, ome=True, metadata=sizes)


def test_a_sheet_gives_each_slide_its_size_stain_and_metadata(archive, run, store, computed):
    sheet = archive / "sheet.csv"
    sheet.write_text("slide_id;path;um_per_px;stain;Age\na;a;0,106;Papanicolaou;31\nb;b/*.png;;;\n")
    assert "pixel size of b is missing" in run(sheet, um_per_px=None, expect=2).err
    run(sheet)
    assert computed() == {"ingest": 1, "grade": 1, "publish": 1}
    slides = rows(store, "slides")
    described = [(row["stain"], row["metadata"]) for row in slides]
    assert described == [("papanicolaou", {"Age": "31"}), ("diff-quik", {})]
    run(archive)
    assert rows(store, "slides") == slides


def test_metadata_gives_the_pixel_size_or_disputes_it(tmp_path, run, store):
    write_ome(tmp_path / "slide" / "a.ome.tif", 1, UM_PER_PX)
    write_ome(tmp_path / "slide" / "b.ome.tif", 2, 0.2)
    write_slide(tmp_path / "slide", 3)
    run(tmp_path / "slide", um_per_px=None, expect=3)
    assert rows(store, "slides")[0]["um_per_px"] == UM_PER_PX
    first, other_size, no_size = (row["error"] for row in rows(store, "fields"))
    assert (first, "0.2 µm" in other_size, "no pixel size" in no_size) == (None, True, True)

    run(tmp_path / "slide")
    assert "pixel_size_mismatch" in rows(store, "slides")[0]["flags"]
    assert [row["flags"] for row in rows(store, "fields")] == [[], ["pixel_size_mismatch"], []]


def test_each_page_is_a_field_that_can_be_corrected(tmp_path, run, store, cli):
    pages = np.stack([small_smear(seed).image for seed in (1, 2)])
    tifffile.imwrite(tmp_path / "scan.tif", pages)
    assert "preprocess.tiff_pages" in run(tmp_path / "scan.tif").err

    cli("export", store, "--format", "labelme", "--to", tmp_path / "labels")
    file = tmp_path / "labels" / "scan" / "scan#2.json"
    content = json.loads(file.read_text())
    assert content["imageData"]
    file.write_text(json.dumps(content | {"shapes": []}))
    run(tmp_path / "scan.tif", "--labels", tmp_path / "labels")
    assert [(row["field_id"], row["n_sperm"]) for row in rows(store, "fields")] == [
        ("scan#1", 2),
        ("scan#2", 0),
    ]


def test_a_sperm_in_two_fields_is_graded_in_the_better(tmp_path, run, store):
    geometry = [
        SpermGeometry(20, 8, 0.2, tail_length_um=25),
        SpermGeometry(50, 24, 3, tail_length_um=20),
    ]
    image = draw_smear(geometry, (288, 560), UM_PER_PX).image
    (tmp_path / "slide").mkdir()
    Image.fromarray(image[:, :380]).save(tmp_path / "slide" / "left.png")
    Image.fromarray(image[9:, 120:]).save(tmp_path / "slide" / "right.png")
    run(tmp_path / "slide")
    sperm = [(row["field_id"], row["duplicate_of"], row["graded"]) for row in rows(store, "sperm")]
    assert sperm == [("left", "right/1", False), ("right", None, True), ("right", None, True)]
    assert rows(store, "sperm")[1]["tail_length_um"] == pytest.approx(25, rel=0.07)
    assert rows(store, "slides")[0]["n_sperm"] == 2


def test_an_image_too_large_once_resampled_fails_from_its_header(tmp_path, run, store):
    Image.new("L", (2200, 2200)).save(tmp_path / "wide.png")
    (tmp_path / "wide.png").write_bytes((tmp_path / "wide.png").read_bytes()[:100])
    assert (
        "108 megapixels once resampled" in run(tmp_path / "wide.png", um_per_px=0.5, expect=3).err
    )
    assert rows(store, "slides")[0]["n_fields_failed"] == 1
