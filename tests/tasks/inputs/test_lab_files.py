"""Sample sheets, metadata, pages and overlapping fields, through a whole run."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

from sperm_core.synthetic import SpermGeometry, draw_smear
from tests.support import UM_PER_PX, last_run, rows, small_smear, write_slide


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
    assert np.array_equal(Image.open(file.parent / content["imagePath"]), pages[1])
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


@pytest.mark.parametrize("um_per_px", [0.5, None])
def test_an_image_that_is_too_large_is_refused_from_its_header(
    tmp_path, run, store, computed, um_per_px
):
    wide = tmp_path / "in" / "wide" / "f.png"
    wide.parent.mkdir(parents=True)
    Image.new("1", (2200, 2200) if um_per_px else (10_800, 10_000)).save(wide)
    wide.write_bytes(wide.read_bytes()[:100])
    assert "108 megapixels" in run(wide, um_per_px=um_per_px, expect=2).err
    assert not store.exists()
    assert "108 megapixels" in run(wide.parent, um_per_px=um_per_px, expect=3).err
    assert computed() == {}
    write_ome(tmp_path / "in" / "good" / "f.ome.tif", 1, UM_PER_PX)
    run(tmp_path / "in", um_per_px=um_per_px, expect=3)
    assert [row["slide_id"] for row in rows(store, "slides")] == ["good"]


def write_files(folder, pictures):
    folder.mkdir()
    for stem, picture in pictures.items():
        tifffile.imwrite(folder / f"{stem}.tif", picture)
    return folder


@pytest.mark.parametrize("name", ["a_z0{}", "Focus {} a_ch00"])
def test_of_a_file_for_each_focus_the_sharpest_is_used(tmp_path, run, store, name):
    depths = [gaussian_filter(small_smear(1).image, (sigma, sigma, 0)) for sigma in (3, 0, 2)]
    pictures = [*depths, small_smear(2).image]
    folder = write_files(tmp_path / "p", {name.format(n): p for n, p in enumerate(pictures)})
    assert "show one field" in run(folder).err
    assert [row["field_id"] for row in rows(store, "fields")] == [name.format(1), name.format(3)]
    assert rows(store, "slides")[0]["n_sperm"] == 4
    if name == "a_z0{}":
        run(folder, "--set", "preprocess.tiff_pages=fields", "--replace")
        assert len(rows(store, "fields")) == 4


@pytest.mark.parametrize("names", ["a_ch00 a_ch01 a_ch02", "C1-a C2-a C3-a", "a_R a_G a_B"])
def test_a_file_for_each_channel_is_named_as_that(tmp_path, run, store, names):
    channels = dict(zip(names.split(), np.moveaxis(small_smear(1).image, 2, 0), strict=True))
    folder = write_files(tmp_path / "p", channels | {"b": small_smear(2).image[..., 1]})
    assert run(folder, expect=3).err.count("colour channels of one field") == 3
    assert rows(store, "slides")[0]["n_sperm"] == 2


def test_a_slide_of_unread_files_has_its_rows(tmp_path, run, store):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "IMG_1.HEIC").touch()
    assert "HEIC format" in run(tmp_path / "p", expect=3).err
    (slide,) = rows(store, "slides")
    assert (slide["n_fields_failed"], slide["percent_normal"]) == (1, None)


def _image(form):
    return lambda file, seed: Image.fromarray(small_smear(seed).image).save(file, form)


def _half_copied(file, seed):
    _image("BMP")(file, seed)
    file.write_bytes(file.read_bytes()[:100_000].ljust(file.stat().st_size, b"\0"))


def _junk(file, seed):
    file.write_bytes(bytes([seed]) * 99)


FILES = {
    "analysed": {"{}.png": _image("PNG"), "{}.JFIF": _image("JPEG"), "{}": _image("TIFF")}
    | {"{} é.webp": _image("WEBP"), "{}.001": _image("BMP"), "{}.tif": _image("PNG")},
    "problem": {"{}.bmp": _half_copied, "{}.jpg": _junk, "{}.heif": _junk, "{}.LSM": _junk}
    | {"{}.dng": _image("TIFF"), "{}.tiff": lambda file, _: file.symlink_to("nowhere")},
    "skipped": {".{}.png": _image("PNG"), "{}.txt": _junk, "{}.zip": _junk, "{}-notes": _junk},
}
FOLDERS = [".", "p1", "p1/raw", "p 2", "2026/p1", "p1/@eaDir/x", "#recycle/p3", ".git"]


@pytest.mark.parametrize("seed", range(3))
def test_every_file_is_analysed_or_named_or_skipped_by_a_rule(tmp_path, run, store, seed):
    choose, root = random.Random(seed).choice, tmp_path / "in"
    write_slide(root, 0)
    fates = {("in", "f1.png"): "analysed"}
    for number in range(14):
        folder, fate = choose(FOLDERS), choose(list(FILES))
        name, write = choose(list(FILES[fate].items()))
        file = root / folder / name.format(f"n{number}")
        file.parent.mkdir(parents=True, exist_ok=True)
        write(file, number % 12)
        is_clutter = any(word in folder for word in ("@eaDir", "#recycle", ".git"))
        fates["in" if folder == "." else folder, file.name] = "skipped" if is_clutter else fate

    run(root, expect=3 if "problem" in fates.values() else 0)
    status = {(row["slide_id"], row["file_name"]): row["status"] for row in rows(store, "fields")}
    problems = last_run(store).problems
    named = {(problem.slide_id, problem.field_id) for problem in problems}

    def fate_of(slide_id, name):
        if status.get((slide_id, name)) == "ok":
            return "analysed"
        ids = {(slide_id, name), (slide_id, Path(name).stem)}
        in_message = any(p.slide_id == slide_id and name in p.message for p in problems)
        return "problem" if ids & named or in_message else "skipped"

    assert {place: fate_of(*place) for place in fates} == fates
