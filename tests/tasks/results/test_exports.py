import csv
import json

import duckdb
import openpyxl
import pytest
import shapely
import zarr
from ome_zarr_models.v05.image_label import ImageLabel
from pycocotools.coco import COCO

from tests.support import UM_PER_PX, rows

NASTY = ["../../x", "<script>document.title='hacked'</script>", "=cmd|' /C calc'!A0"]


@pytest.fixture
def export(cli, first_run, tmp_path):
    def call(form, source=first_run / "store", expect=0):
        outcome = cli("export", source, "--format", form, "--to", tmp_path / "out" / "put")
        assert outcome.exit_status == expect, outcome
        return tmp_path / "out" / "put"

    return call


def read_csv(file):
    return list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))


def test_the_three_table_formats_hold_the_rows(export, first_run):
    sperm = rows(first_run / "store", "sperm")
    lengths = [row["head_length_um"] for row in sperm]
    snapshot = duckdb.read_parquet(str(export("parquet") / "sperm.parquet")).fetchall()
    assert snapshot == [tuple(row.values()) for row in sperm]

    text = read_csv(export("csv") / "sperm.csv")
    assert [float(row["head_length_um"]) for row in text] == lengths
    assert text[0]["duplicate_of"] == ""

    book = openpyxl.load_workbook(export("xlsx") / "spermflow.xlsx")
    assert book.sheetnames == ["slides", "fields", "sperm"]
    header, *body = book["sperm"].values
    assert [row[header.index("head_length_um")] for row in body] == pytest.approx(lengths)


def test_an_edited_table_is_not_overwritten(export):
    export("csv")
    edited = export("csv") / "slides.csv"
    edited.write_text("my notes")
    export("csv", expect=3)
    assert edited.read_text() == "my notes"


def test_pycocotools_loads_the_masks(export, first_run):
    coco = COCO(export("coco") / "b" / "coco.json")
    nuclei = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds("nucleus")))
    assert len(coco.getAnnIds(catIds=coco.getCatIds("sperm"))) == 2
    for nucleus, row in zip(nuclei, rows(first_run / "store", "sperm")[-2:], strict=True):
        y, x = coco.annToMask(nucleus).nonzero()
        assert len(x) * UM_PER_PX**2 == pytest.approx(row["nucleus_area_um2"], rel=0.03)
        assert [x.min(), y.min()] == nucleus["bbox"][:2]


def test_geojson_has_valid_polygons_with_measurements(export, first_run):
    features = json.loads((export("geojson") / "b" / "f1.geojson").read_text())["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert all(shape.is_valid for shape in shapes)
    row = rows(first_run / "store", "sperm")[-2]
    assert features[0]["properties"]["measurements"]["head_width_um"] == row["head_width_um"]
    assert shapes[0].contains(shapely.Point(row["head_x_px"], row["head_y_px"]))
    assert shapes[0].area == sum(shape.area for shape in shapes[1:5])


def test_the_stored_masks_are_valid_ome_zarr(first_run):
    masks = ImageLabel.from_zarr(zarr.open_group(next(first_run.rglob("masks.zarr")), mode="r"))
    assert masks.attributes.ome.multiscales[0].axes[-1].unit == "micrometer"


def test_a_slides_name_stays_text(first_run, tmp_path, run, store, export, cli):
    images = sorted(first_run.glob("archive/*/*.png"))
    with (tmp_path / "sheet.csv").open("w") as sheet:
        csv.writer(sheet).writerows(
            [("slide_id", "path", NASTY[1]), *zip(NASTY, images, NASTY, strict=True)]
        )
    run(tmp_path / "sheet.csv")

    assert [row["slide_id"] for row in rows(store, "slides")] == NASTY
    assert read_csv(export("csv", store) / "slides.csv")[2]["slide_id"] == f"'{NASTY[2]}"
    cell = openpyxl.load_workbook(export("xlsx", store) / "spermflow.xlsx")["slides"]["A4"]
    assert (cell.value, cell.data_type) == (NASTY[2], "s")
    assert cli("report", store).exit_status == 0
    assert not any("<script>document" in page.read_text() for page in store.rglob("*.html"))
    for form in ("coco", "geojson"):
        export(form, store)
    (export("parsing", store) / "%2E%2E" / "%2E%2E" / "x" / "f1-2.png").unlink()
    run(tmp_path / "sheet.csv", "--labels", tmp_path / "out" / "put")
    assert [row["n_sperm"] for row in rows(store, "slides")] == [1, 2, 2]
    assert {path.name for path in tmp_path.iterdir()} == {"sheet.csv", "store", "out"}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["put"]
