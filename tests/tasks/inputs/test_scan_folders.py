"""What lies beside a scan, or in its place."""

import pytest
from PIL import Image

from tasks.inputs.sources import find_slides
from tasks.storage.files import image_stamp
from tests.scan_files import smear_image, write_scan
from tests.sperm_core.scans.vendor_files import LABEL, write_dicom, write_dicom_scan
from tests.support import last_run

IMAGE = smear_image()[:64, :64]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".jpg", ".png")):
            Image.fromarray(LABEL).save(folder / name)
        else:
            (folder / name).write_bytes(b"II*\0" + bytes(200))


def found(folder):
    slides = find_slides(folder).slides
    return {slide.slide_id: [field.image.name for field in slide.fields] for slide in slides}


@pytest.mark.parametrize("name", ["IM0", "1.2.826.0.1.10", "a.DCM", "a.dicom", "a.ima", "a.level0"])
def test_a_dicom_scan_is_its_folders_slide_whatever_its_files_are_called(tmp_path, name):
    write_dicom_scan(tmp_path / "p1" / name, IMAGE, 0.11)
    write_dicom(tmp_path / "p1" / "0.dcm", series=2)
    write_dicom(tmp_path / "p1" / "0-label.dcm", LABEL, kind="LABEL/NONE", series=3)
    write_dicom(tmp_path / "DICOMDIR", series=4)
    assert found(tmp_path) == {"p1": [name]}
    assert "0-label.dcm" in find_slides(tmp_path).notes[0]


def test_dicom_scans_in_one_folder_are_told_apart(tmp_path):
    for series in (1, 2):
        write_dicom_scan(tmp_path / f"1.2.{series}", IMAGE, 0.11, series)
    assert found(tmp_path) == {"1.2.1": ["1.2.1"], "1.2.2": ["1.2.2"]}


def test_a_dicom_scan_has_changed_if_any_of_its_files_has(tmp_path):
    write_dicom_scan(tmp_path / "IM0", IMAGE, 0.11)
    before = image_stamp(tmp_path / "IM0")
    (tmp_path / "IM01").unlink()
    assert image_stamp(tmp_path / "IM0") != before


@pytest.mark.parametrize(
    ("scan", "photographs"),
    [
        ("s.scn", ["s_label.jpg", "s.jpg", "SlideMacro.png", "S.png", "s.scn.jpg"]),
        ("s.scn", ["s/label.jpg", "labels/s.jpg", "s_lbl.jpg"]),
        ("s.vms", ["s(1,0).jpg", "s_map2.jpg"]),
        ("s.vsi", ["s_Overview.jpg", "label.png", "s_SlideLabel.jpg"]),
        ("damaged.tif", ["damaged_label.jpg"]),
    ],
)
def test_photographs_beside_a_scan_that_is_not_read_are_no_fields(tmp_path, scan, photographs):
    write(tmp_path / "p1", scan, *photographs)
    assert found(tmp_path) == {"p1": [scan]}


def test_a_label_beside_a_file_of_an_unknown_kind_is_no_field(tmp_path):
    write(tmp_path / "p1", "s.xyz", "s_label.jpg", "1.jpg", "macro 2.jpg", "macro 2.json")
    assert found(tmp_path) == {"p1": ["1.jpg", "macro 2.jpg"]}


def test_a_field_is_kept_whose_name_only_sounds_like_a_label(tmp_path):
    write(tmp_path / "p1", "damaged.tif", "macrocephalic.jpg", "unlabelled.jpg")
    assert found(tmp_path) == {"p1": ["damaged.tif", "macrocephalic.jpg", "unlabelled.jpg"]}


@pytest.mark.parametrize(
    "names",
    [
        [
            "s.dzi",
            "s_label.jpg",
            "associated_images/1.jpg",
            "s_files/0/0_0.jpg",
            "s_files/11/3_1.png",
        ],
        ["s/ImageProperties.xml", "s/TileGroup0/0-0-0.jpg", "s/TileGroup1/5-3-1.jpg"],
        ["s/full/90,/0/default.jpg", "s/0,0,512,512/512,/0/default.jpg"],
    ],
    ids=["deep zoom", "zoomify", "iiif"],
)
def test_a_scan_that_was_cut_up_for_browsers_is_one_problem(tmp_path, names):
    write(tmp_path, *names)
    (slide,) = find_slides(tmp_path).slides
    assert slide.slide_id == "s"
    assert "Deep Zoom" in slide.error


def test_what_leica_saves_beside_an_export_is_no_slide(tmp_path):
    write(tmp_path / "p1", "a.png", "LeicaLogo.jpg", "MetaData/LeicaLogo.jpg", "MetaData/LUT.png")
    assert found(tmp_path) == {"p1": ["a.png"]}


def test_among_scans_whatever_has_no_pixel_size_fails_alone(tmp_path, run, store):
    write_scan(tmp_path / "in" / "p1.tif", um_per_px=None)
    write_scan(tmp_path / "in" / "p2.tif")
    write(tmp_path / "in", "snapshots/1.jpg")
    outcome = run(tmp_path / "in", um_per_px=None, expect=3)
    assert "Published 1 slide" in outcome.out
    assert {problem.slide_id for problem in last_run(store).problems} == {"p1", "snapshots"}
