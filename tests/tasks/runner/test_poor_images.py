"""A run gives no figure that its images cannot support."""

import numpy as np
from PIL import Image, ImageFilter

from tests.support import rows, small_smear, write_slide

SLIDES = {"a": (1, 2, 3), "b": (4, 5, 6)}


def blur(file):
    Image.open(file).filter(ImageFilter.GaussianBlur(3.5)).save(file)


def test_poor_fields_are_left_out_and_a_slide_of_them_has_no_figure(tmp_path, run, store):
    some, most = (write_slide(tmp_path / "in" / name, *seeds) for name, seeds in SLIDES.items())
    blur(some / "f1.png")
    blur(most / "f1.png")
    # No sperm is found here, and the field still counts as poor.
    Image.new("RGB", (384, 288), "white").save(most / "f2.png")
    outcome = run(tmp_path / "in")

    first, second = rows(store, "slides")
    assert (first["n_sperm"], first["n_assessed"]) == (6, 4)
    assert first["ungraded_counts"] == second["ungraded_counts"] == {"poor_image": 2}
    assert first["percent_normal"] is not None
    assert second["percent_normal"] is second["tzi"] is None
    assert "poor_image" in first["flags"] and "poor_image" in second["flags"]
    said = " ".join(outcome.err.split())
    assert "poor_image (4 sperm)" in said and "Take those images again" in said


def test_a_black_border_is_the_edge_of_the_field_in_every_stage(tmp_path, run, store):
    image = small_smear(1).image
    (tmp_path / "s").mkdir()
    Image.fromarray(np.pad(image[:, :200], ((0, 0), (0, 90), (0, 0)))).save(
        tmp_path / "s" / "f.png"
    )
    run(tmp_path / "s")
    # Measuring again reads the lit area from the store.
    run(tmp_path / "s", "--replace", "--set", "measure.max_gap_um=7")
    sperm = rows(store, "sperm")
    assert [row["tail_length_um"] for row in sperm] == [None, None]
    assert all("tail_leaves_field" in row["flags"] for row in sperm)
