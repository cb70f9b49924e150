import pytest

from tests.scan_files import use_small_tiles, write_scan


@pytest.fixture
def store(cli, tmp_path, monkeypatch):
    use_small_tiles(monkeypatch)
    scan = write_scan(tmp_path / "p1.tif")
    assert cli("run", scan, "--out", tmp_path / "store", "--direct").exit_status == 0
    return tmp_path / "store"


def test_a_scans_sperm_are_reviewed_above_its_map(start, browser):
    with start() as (_, address), browser.new_context() as context:
        page = context.new_page()
        page.goto(address)
        page.get_by_role("textbox").fill("AB")
        page.keyboard.press("Enter")
        page.locator("a[href^='review']").first.click()
        page.locator("#card image").first.wait_for()
        assert "Analysed: 4" in page.inner_text(".scan-map")
