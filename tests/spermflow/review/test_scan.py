import shutil

import pytest
from playwright.sync_api import expect

from spermflow.cli.main import execute
from tests.scan_files import use_small_tiles, write_scan
from tests.support import rows


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """A scan, analysed into the store beside it."""
    file = write_scan(tmp_path_factory.mktemp("scan") / "p1.tif")
    with pytest.MonkeyPatch.context() as patch:
        use_small_tiles(patch)
        assert execute(["run", str(file), "--out", str(file.with_name("store")), "--direct"]) == 0
        yield file


@pytest.fixture
def store(scan, tmp_path):
    return shutil.copytree(scan.with_name("store"), tmp_path / "store")


def test_a_scans_sperm_are_reviewed_beside_its_map(url, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url)
        page.get_by_role("textbox").fill("AB")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="p1", exact=True).click()
        page.get_by_role("link", name="Review").click()
        expect(page.locator(".scan-map")).to_be_in_viewport(ratio=1)
        expect(page.locator(".scan-map .here")).to_be_visible()
        expect(page.locator(".scan-map image")).to_be_visible()
        tile, ring = (
            page.locator(f".scan-map {part}").bounding_box() for part in (".chosen", ".here")
        )
        for corner, side in (("x", "width"), ("y", "height")):
            assert 0 < ring[corner] + ring[side] / 2 - tile[corner] < tile[side]
        page.keyboard.press("v")
        page.locator(".card").first.click()
        expect(page.locator("#one .here")).to_be_visible()
        page.get_by_role("link", name="Summary").click()
        expect(page.locator("#summary")).to_contain_text("The whole scan was analysed.")


def test_a_verdict_on_a_scan_outlives_its_tiles(cli, scan, store, tmp_path):
    last = [row for row in rows(store, "sperm") if row["fully_assessed"]][-1]
    line = f"p1,{last['head_x_px'] + 5},{last['head_y_px']},not_sperm,Ana"
    (tmp_path / "v.csv").write_text(f"slide_id,x_px,y_px,verdict,reader\n{line}\n")
    assert cli("verdicts", store, "--add", tmp_path / "v.csv").exit_status == 0
    (judged,) = [row for row in rows(store, "sperm") if row["reader"]]
    assert (judged["field_id"], judged["sperm_id"]) == (last["field_id"], last["sperm_id"])
    again = ["--out", store, "--direct", "--replace", "--um-per-px", 0.115]
    assert cli("run", scan, *again).exit_status == 0
    (judged,) = [row for row in rows(store, "sperm") if row["reader"]]
    assert judged["head_x_px"] == pytest.approx(last["head_x_px"], abs=3)
