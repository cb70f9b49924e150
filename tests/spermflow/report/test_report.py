import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from sperm_core.grade.defects import DEFECTS
from sperm_core.grade.results import SlideFlag
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements
from spermflow.report.wording import EVIDENCE, FLAG_MEANINGS
from tests.support import rows, snapshot, write_field


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(offline=True)


def test_the_report_in_a_browser(archive, run, cli, store, request):
    run(archive, "--set", "grade.head_max_area_um2=10.55", "--replace")
    assert cli("report", store).exit_status == 0
    slide = rows(store, "slides")[0]
    n_large = slide["defect_counts"]["large_head"]
    assert 0 < n_large < 4
    page, faults = request.getfixturevalue("page"), []
    for event in ("pageerror", "requestfailed"):
        page.on(event, lambda fault: faults.append(fault))

    page.goto((store / "report" / "index.html").as_uri())
    page.get_by_role("searchbox").fill("implausible")
    assert page.locator("tbody tr:visible").count() == 0
    page.get_by_role("searchbox").fill("")
    page.get_by_role("link", name="a", exact=True).click()

    assert page.locator(".headline").inner_text() == f"{slide['percent_normal']:.1f}%"
    assert "too few sperm" in page.locator(".warning").first.inner_text()
    assert page.locator("g.overlay:visible").count() == 4
    page.get_by_label("Overlay").uncheck()
    assert page.locator("g.overlay:visible").count() == 0
    page.get_by_label("Show").select_option("large_head")
    cards = page.locator(".card:visible")
    assert cards.count() == n_large
    assert re.search(r"large head: 1[\d.]+ µm², limit 10\.55", cards.first.text_content())
    assert len(re.findall(rb"/Type /Page\b", page.pdf())) == 1
    assert faults == []


def test_only_changed_pages_are_written_and_never_over_another_image(archive, run, cli, store):
    write_field(archive / "b" / "f1.png", 9)
    outcome = cli("report", store)
    assert (outcome.exit_status, "b: 1 of its images have moved" in outcome.err) == (3, True)
    before = snapshot(store / "report")
    run(archive, "--replace")
    assert cli("report", store).exit_status == 0
    assert (
        len({file.parent for file, _ in snapshot(store / "report").items() & before.items()}) == 1
    )


def test_every_defect_and_flag_is_explained():
    assert set(EVIDENCE) == {defect for defects in DEFECTS.values() for defect in defects}
    assert set(SlideFlag) <= set(FLAG_MEANINGS)
    for text in EVIDENCE.values():
        assert text.format(limit=dict(GradeSettings()), **vars(Measurements(flags=()))) != text
