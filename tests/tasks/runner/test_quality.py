"""The numbers that say how each field was taken."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support import UM_PER_PX, rows, small_smear


def test_blur_light_and_stain_are_each_a_number(tmp_path, run, store):
    image = small_smear(1).image
    glass = np.median(image, axis=(0, 1))
    versions = {
        "blurred": cv2.GaussianBlur(image, (0, 0), 0.2 / UM_PER_PX),
        "dim": 0.7 * image,
        "pale": np.sqrt(image * glass),
        "plain": image,
    }
    for name, pixels in versions.items():
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.fromarray(np.uint8(pixels)).save(tmp_path / "in" / name / "f.png")
    run(tmp_path / "in")

    blurred, dim, pale, plain = rows(store, "fields")
    assert blurred["blur_um"] == pytest.approx(np.hypot(plain["blur_um"], 0.2), rel=0.15)
    assert plain["glass_level"] == pytest.approx(glass.max(), abs=3)
    assert dim["glass_level"] == pytest.approx(0.7 * glass.max(), abs=3)
    assert dim["stain_density"] == pytest.approx(plain["stain_density"], rel=0.05)
    assert pale["stain_density"] == pytest.approx(plain["stain_density"] / 2, rel=0.1)
    slide = rows(store, "slides")[-1]
    areas = [row["head_area_um2"] for row in rows(store, "sperm") if row["slide_id"] == "plain"]
    assert slide["median_head_area_um2"] == pytest.approx(np.median(areas))
    assert slide["median_blur_um"] == plain["blur_um"]


def test_the_time_of_capture_is_the_cameras_or_null(tmp_path, run, store):
    (folder := tmp_path / "in").mkdir()
    times = {"a.jpg": "2026:03:04 05:06:07", "b.png": "2026:03:04 05:06:08"}
    times |= {"c.tif": "2026:03:04 05:06:01", "d.jpg": "0000:00:00 00:00:00", "e.png": None}
    for seed, (name, time) in enumerate(times.items()):
        exif = Image.Exif()
        if time:
            exif[ExifTags.Base.DateTime] = time
        if name == "a.jpg":
            exif[ExifTags.Base.DateTime] = "2026:12:12 12:12:12"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        Image.fromarray(small_smear(seed).image).save(folder / name, exif=exif)
    run(folder)

    expected = [f"2026-03-04T05:06:0{second}" for second in (7, 8, 1)]
    assert [row["captured_at"] for row in rows(store, "fields")] == [*expected, None, None]
    assert rows(store, "slides")[0]["captured_at"] == expected[2]
