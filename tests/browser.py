"""Chromium, at the sizes of a laptop and a tablet."""

import os
import re
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

DEVICES = {
    "laptop": {"viewport": {"width": 1280, "height": 720}},
    "tablet": {"viewport": {"width": 768, "height": 1024}, "has_touch": True},
}


@pytest.fixture(scope="module")
def browser():
    """Playwright holds this thread's event loop, so it must end before Prefect is used."""
    # The headless shell is the same engine, without the cost of drawing a window's own parts.
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        # Without a GPU, Chromium would emulate one, at a multiple of the cost.
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module", params=DEVICES)
def device(browser, request):
    """A tab with no network. One serves a whole module, since opening it is what costs."""
    with browser.new_context(offline=True, **DEVICES[request.param]) as context:
        yield context.new_page()


@pytest.fixture
def page(device):
    """The tab. A script's error or a file that is missing fails the test."""
    faults = []

    def record(fault):
        if getattr(fault, "failure", "") != "net::ERR_ABORTED":
            faults.append(fault)

    events = ("pageerror", "requestfailed")
    for event in events:
        device.on(event, record)
    yield device
    for event in events:
        device.remove_listener(event, record)
    assert faults == []


def accessibility_faults(page):
    """List whatever axe finds, however slight."""
    violations = Axe().run(page).response["violations"]
    return [(fault["id"], [node["html"][:200] for node in fault["nodes"]]) for fault in violations]


def cut_off(page):
    """List the visible text that is wider than its place, or than the window."""
    return page.evaluate(
        """() => [...document.querySelectorAll("th, td, h1, h2, p, nav a, select")]
            .filter(part => part.scrollWidth > part.clientWidth + 1 && part.clientWidth
                || part.getBoundingClientRect().right > innerWidth)
            .map(part => part.textContent)"""
    )


def n_printed_pages(page, paper="A4"):
    return len(re.findall(rb"/Type /Page\b", page.pdf(format=paper)))
