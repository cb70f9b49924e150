"""Whole reviews and blind readings: by keyboard on a laptop, and by touch on a tablet."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser import DEVICES, accessibility_faults, cut_off
from tests.support import all_rows, rows

READER = "<b onmouseover=alert(1)>Zoë</b> & co"
BUTTONS = {"n": "Normal", "a": "Abnormal", "h": "Head defect", "x": "Not a sperm", "u": "Undo"}
BUTTONS |= {"o": "Outline", "d": "Defects…", "f": "Finish the review", "r": "Try again"}


class Person:
    def __init__(self, page, has_touch):
        self.page, self.has_touch = page, has_touch

    def use(self, control, key="Enter"):
        control.tap() if self.has_touch else control.press(key)

    def follow(self, name, role="link"):
        with self.page.expect_navigation():
            self.use(self.page.get_by_role(role, name=name, exact=True))

    def begin(self, url, name):
        self.page.goto(url)
        self.page.get_by_label("Your name").fill(name)
        self.follow("Begin", "button")

    def say(self, key):
        button = self.page.get_by_role("button", name=BUTTONS[key], exact=True)
        expect(button).to_be_enabled()
        button.tap() if self.has_touch else self.page.keyboard.press(key)

    def judge(self, keys):
        for key in keys:
            self.say(key)
        expect(self.page.locator("#saving")).to_have_text("All saved.")

    def finds_the_page_sound(self):
        assert accessibility_faults(self.page) == cut_off(self.page) == []
        assert self.page.locator("img[src=x], b[onmouseover]").count() == 0


@pytest.fixture(params=DEVICES)
def person(browser, request):
    faults = []
    with browser.new_context(**DEVICES[request.param]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent))
        yield Person(page, request.param == "tablet")
    assert faults == []


def test_a_whole_review(person, url, store, markup):
    page, before = person.page, rows(store, "sperm")
    person.begin(url, READER)
    person.finds_the_page_sound()
    person.follow(markup)
    expect(page.get_by_role("heading", level=1)).to_have_text(markup)
    expect(page.locator("#figure")).to_have_text("12.5% normal")
    expect(page.locator(".close .outline")).to_be_visible()
    person.say("o")
    expect(page.locator(".close .outline")).to_be_hidden()

    person.judge("nnhx")
    expect(page.locator("#detail")).to_contain_text("3 of 39")
    person.judge("u")
    expect(page.locator("#position")).to_have_text("Sperm 4 of 40.")
    expect(page.locator("#figure")).to_have_text("10.0% normal")

    person.say("d")
    for defect in ("Tapered head", "Coiled tail"):
        person.use(page.get_by_label(defect), "Space")
    person.use(page.get_by_role("button", name="Abnormal, with these"))
    expect(page.locator("#position")).to_have_text("Sperm 5 of 40.")
    expect(page.locator("#done")).to_be_hidden()

    page.route("**/judge", lambda route: route.abort(), times=1)
    person.say("n")
    expect(page.get_by_role("alert")).to_contain_text("Your last verdict is not saved.")
    person.judge("r")
    page.reload()
    expect(page.locator("#position")).to_have_text("Sperm 6 of 40.")
    person.judge("a" * 15)
    expect(page.locator("#advice")).to_contain_text("You may stop. The other 20 sperm")
    person.finds_the_page_sound()
    with page.expect_navigation():
        person.say("f")
    expect(page.locator("tbody td").last).to_contain_text(f"Reviewed by {READER} on 20")

    (slide,), after = rows(store, "slides"), rows(store, "sperm")
    assert (slide["reviewed_by"], slide["n_reviewed"], slide["percent_normal"]) == (READER, 20, 7.5)
    seen = [row["normality"] for row in after if row["verdict_source"] == "person"]
    assert sorted(seen) == sorted(row["normality"] for row in before)[20:]
    assert ["tapered_head", "coiled_tail"] in [row["defects"] for row in after]


def test_a_whole_blind_reading_by_two_readers(person, url, store, markup, cli):
    page, before, answers = person.page, all_rows(store), []
    for reader, keys in ((READER, "nnaaaa"), ("Bo", "nnuaaaaa")):
        person.begin(url, reader)
        person.follow("Blind reading")
        page.get_by_label("Sperm to read now").evaluate("list => list.options[1].value = 6")
        page.on("response", lambda answer: "/card" in answer.url and answers.append(answer))
        person.follow("Begin", "button")
        person.judge(keys)
        for sent in (page.content(), answers[-1].text()):
            assert not any(word in sent for word in ('"outline', "engine", "ormality", "onerror"))
        person.follow("See the agreement")
    expect(page.locator("tbody tr")).to_have_count(3)
    person.use(page.locator("tbody tr").last.get_by_role("link"))
    expect(page.locator("#differing")).to_have_text(f"Where {READER} and Bo differ")
    expect(page.locator("figcaption")).to_contain_text([markup])
    expect(page.locator("figure img")).not_to_have_js_property("naturalWidth", 0)
    person.finds_the_page_sound()
    pair = json.loads(cli("agreement", store, "--json").out)["pairs"][-1]
    assert (pair["a"], pair["b"], pair["n"], pair["n_differ"]) == (READER, "Bo", 6, 1)
    assert all_rows(store) == before
