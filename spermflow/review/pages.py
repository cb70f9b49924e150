"""The app's pages. Each carries the reader's name in its address."""

from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from sperm_core.base.errors import InputError
from sperm_core.grade.defects import OF_PART
from spermflow.report.pages.notes import natural_order
from spermflow.report.scan_map import scan_map
from spermflow.review.cards import TEMPLATES
from spermflow.review.judging import AtDesk, SlideKey, slide_state
from tasks.publishing.read import read_all_rows
from tasks.review.blind_sample import blind_sample
from tasks.review.judged import FLATTERED, read_judged
from tasks.store.people.verdicts import ENGINE, reader_name
from tasks.store.slides import SlideRecord

_SLIDES_PER_PAGE, _SPERM_PER_PAGE = 50, 24
_PageNumber = Annotated[int, Query(ge=1)]
router = APIRouter()


def page(template: str, status: int = 200, **values: Any) -> HTMLResponse:
    def link(path: str, **query: object) -> str:
        return f"{path}?{urlencode({'reader': values['reader'], **query})}"

    return HTMLResponse(TEMPLATES.get_template(template).render(link=link, **values), status)


@router.get("/")
def ask_name(reader: str | None = None) -> Response:
    try:
        if reader is not None:
            return RedirectResponse(f"slides?{urlencode({'reader': reader_name(reader)})}", 303)
    except InputError as error:
        return page("name.html", reader="", message=str(error))
    return page("name.html", reader="", message="")


@router.get("/style.css")
def shared_style() -> Response:
    style = files("spermflow.report") / "templates" / "style.css"
    return Response(style.read_bytes(), media_type="text/css")


@router.get("/slides")
def slides(desk: AtDesk, reader: str, find: str = "", number: _PageNumber = 1) -> Response:
    desk.write_now()
    ids = desk.slide_ids()
    found = [key for key, name in ids.items() if find.strip().casefold() in name.casefold()]
    found.sort(key=lambda key: natural_order(ids[key]))
    shown, n_pages = _page_of(found, number, _SLIDES_PER_PAGE)
    # A slide that a run is only just adding has no row yet.
    rows = read_all_rows(desk.store, "slides", shown)
    return page(
        "slides.html",
        reader=reader_name(reader),
        rows={desk.store.key(row["slide_id"]): row for row in rows},
        find=find,
        number=number,
        n_pages=n_pages,
    )


@router.get("/review")
def review(desk: AtDesk, reader: str, slide: SlideKey) -> Response:
    opened = desk.current(slide)
    if not opened.order:
        raise InputError("No sperm of this slide could be assessed. The report says why.")
    sperm = [[slide, opened.version, place] for place in opened.order]
    start = {"kind": "overruling", "sperm": sperm, **slide_state(opened)}
    return _judging_page(reader, start, opened.record)


@router.get("/blind")
def blind(
    desk: AtDesk,
    reader: str,
    n: Annotated[int | None, Query(ge=1, le=1000)] = None,
    slide: SlideKey | None = None,
) -> Response:
    if n is None:
        return page("blind.html", reader=reader_name(reader))
    keys = [slide] if slide else desk.slide_keys()
    drawn = blind_sample(desk.store, keys, desk.current, reader_name(reader), n)
    if not drawn:
        raise InputError("There is no assessed sperm that you have not read yet.")
    sperm = [[each.slide_key, each.version, each.place] for each in drawn]
    return _judging_page(reader, {"kind": "blind", "sperm": sperm, "said": {}}, None)


@router.get("/agreement")
def agreement(
    desk: AtDesk, reader: str, a: str = ENGINE, b: str = "", number: _PageNumber = 1
) -> Response:
    judged, reader = read_judged(desk.store, "blind"), reader_name(reader)
    pairs = list(judged.pairs())
    names = [(first, second) for first, second, _ in pairs]
    if names and (a, b) not in names:
        a, b = next((pair for pair in names if reader in pair), names[0])
    differing = [
        (sperm, calls)
        for sperm in judged.sperm
        if {a, b} <= (calls := sperm.calls()).keys() and calls[a] != calls[b]
    ]
    shown, n_pages = _page_of(differing, number, _SPERM_PER_PAGE)
    return page(
        "agreement.html",
        reader=reader,
        pairs=pairs,
        a=a,
        b=b,
        differing=shown,
        note=FLATTERED if judged.is_calibrated else "",
        n_unmatched=len(judged.unmatched),
        number=number,
        n_pages=n_pages,
    )


def _judging_page(reader: str, start: dict[str, Any], slide: SlideRecord | None) -> Response:
    name = reader_name(reader)
    start = start | {"reader": name}
    return page(
        "judge.html",
        reader=name,
        start=start,
        slide_id=slide and slide.slide_id,
        scan_map=slide and scan_map(slide),
        defects=OF_PART,
    )


def _page_of(items: list[Any], number: int, per_page: int) -> tuple[list[Any], int]:
    return items[(number - 1) * per_page : number * per_page], -(-len(items) // per_page)
