"""What the page that shows one sperm after another asks of the server."""

from typing import Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from sperm_core.base.errors import InputError
from sperm_core.grade.defects import in_order
from spermflow.console.words import term
from spermflow.report.templating import percent
from spermflow.review.cards import card_html, head_jpeg
from spermflow.review.desk import Desk
from tasks.review.open_slide import OpenSlide
from tasks.store.people.verdicts import Call, Kind, Verdict, reader_name

SlideKey = Annotated[str, Field(pattern="^[0-9a-f]{20}$")]
router = APIRouter()


def _desk(request: Request) -> Desk:
    return request.app.state.desk


AtDesk = Annotated[Desk, Depends(_desk)]


class OfSlide(BaseModel):
    slide: SlideKey
    version: str

    def opened(self, desk: Desk) -> OpenSlide:
        return desk.slide(self.slide, self.version)


class OfSperm(OfSlide):
    place: int = Field(ge=0)
    kind: Kind

    def opened(self, desk: Desk) -> OpenSlide:
        slide = super().opened(desk)
        if self.place >= len(slide.engine_rows) or not slide.engine_rows[self.place]["graded"]:
            raise InputError("The slide has no such sperm. Reload the page.")
        return slide


class Withdrawal(OfSperm):
    id: str = Field(pattern="^[0-9a-f-]{16,40}$")
    """Chosen by the page, so that it can send a verdict again if no answer comes."""
    reader: str


class Judgement(Withdrawal):
    verdict: Call
    defects: list[str] = []


class Finish(OfSlide):
    reader: str


@router.get("/card")
def card(desk: AtDesk, sperm: Annotated[OfSperm, Query()]) -> HTMLResponse:
    return HTMLResponse(card_html(sperm.opened(desk), sperm.place, sperm.kind == "blind"))


@router.get("/head")
def head(desk: AtDesk, sperm: Annotated[OfSperm, Query()]) -> Response:
    return Response(head_jpeg(sperm.opened(desk), sperm.place), media_type="image/jpeg")


@router.get("/state")
def state(desk: AtDesk, of: Annotated[OfSlide, Query()]) -> dict[str, Any]:
    return slide_state(of.opened(desk))


@router.post("/judge")
def judge(desk: AtDesk, given: Judgement) -> dict[str, Any]:
    """Answer only when the verdict is in the store."""
    slide, defects = given.opened(desk), in_order(given.defects)
    if len(defects) < len(set(given.defects)) or (defects and given.verdict != "abnormal"):
        raise InputError("Only an abnormal sperm has defects, and only those in the list.")
    reader = reader_name(given.reader)
    now = slide.judge(given.kind, given.place, given.id, reader, given.verdict, defects)
    return _outcome(desk, slide, given.kind, now)


@router.post("/withdraw")
def withdraw(desk: AtDesk, given: Withdrawal) -> dict[str, Any]:
    slide = given.opened(desk)
    now = slide.withdraw(given.kind, given.place, given.id, reader_name(given.reader))
    return _outcome(desk, slide, given.kind, now)


@router.post("/finish")
def finish(desk: AtDesk, given: Finish, later: BackgroundTasks) -> None:
    given.opened(desk).finish(reader_name(given.reader))
    later.add_task(desk.write_now, everywhere=True)


def slide_state(slide: OpenSlide) -> dict[str, Any]:
    said = {place: _in_words(verdict) for place, verdict in slide.read_again().items()}
    return {"said": said, "progress": _progress(slide)}


def _outcome(desk: Desk, slide: OpenSlide, kind: Kind, now: Verdict | None) -> dict[str, Any]:
    said = now and _in_words(now)
    if kind == "blind":
        return {"said": said}
    desk.write_soon(slide)
    return {"said": said, "progress": _progress(slide)}


def _in_words(verdict: Verdict) -> dict[str, str]:
    defects = ", ".join(term("defect", name).title.lower() for name in verdict.defects)
    return {"verdict": verdict.verdict, "defects": defects, "reader": verdict.reader}


def _progress(slide: OpenSlide) -> dict[str, Any]:
    now = slide.progress()
    figure, detail = "No figure", "The report says why."
    if now.interval:
        figure = f"{percent(now.percent_normal)}% normal"
        low, high = now.interval
        detail = f"{now.n_normal} of {now.n_assessed}; 95% interval {low:.1f} to {high:.1f}%"
    return {"figure": figure, "detail": detail, "nSeen": now.n_seen, "mayStop": now.may_stop}
