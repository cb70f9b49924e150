"""The report's own pages, made afresh for each request, and signing them."""

from mimetypes import guess_type
from typing import Annotated

from fastapi import APIRouter, Path, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from sperm_core.base.errors import InputError
from spermflow.console.terminal import warn
from spermflow.report.pages.index import index_page
from spermflow.report.pages.sample import sample_page
from spermflow.report.pages.slide import slide_page
from spermflow.report.scan_map import scan_map
from spermflow.review.judging import AtDesk, Reader, SlideKey
from tasks.review.sign import sign
from tasks.storage.digests import digest_of
from tasks.store import layout

router = APIRouter()


class Signing(BaseModel):
    sample: str
    seen: str
    reader: str
    reason: str | None = None


@router.get("/index.html")
def worklist(desk: AtDesk, reader: Reader) -> Response:
    return HTMLResponse(index_page(desk.contents(), reader))


@router.get("/samples/{key}.html")
def sample(desk: AtDesk, reader: Reader, key: SlideKey) -> Response:
    slides = [slide for slide in desk.contents(key).slides if slide.sample_key == key]
    row = slides[0].sample if slides else None
    slides = [slide for slide in slides if row and slide.slide_id in row["slide_ids"]]
    if not row or len(slides) < len(row["slide_ids"]):
        raise InputError("This sample is gone, or a run is writing it just now.")
    drawings = [desk.drawing(slide.key, slide.row["result_id"]) for slide in slides]
    for drawing in drawings:
        drawing.draw_examples()
    pictures = [drawing.pictures() for drawing in drawings]
    return HTMLResponse(sample_page(row, slides, pictures, digest_of(repr(slides)), reader))


@router.post("/api/sign")
def sign_sample(desk: AtDesk, given: Signing) -> None:
    sign(desk.store, given.sample, given.reader, given.reason, warn, given.seen)


@router.get("/compare/{name}")
def comparison(desk: AtDesk, name: Annotated[str, Path(pattern=r"^\w[\w.-]*$")]) -> Response:
    if desk.store.size(path := f"{layout.COMPARISONS}/{name}") is None:
        raise InputError("This comparison is out of date. Run `spermflow compare` again.")
    return Response(desk.store.read(path), media_type=guess_type(name)[0])


@router.get("/{key}/index.html")
def slide(desk: AtDesk, reader: Reader, key: SlideKey) -> Response:
    found = desk.listed(key)
    drawing = desk.drawing(key, found.row["result_id"])
    digest, on_map = digest_of(repr(found)), scan_map(drawing.slide)
    return HTMLResponse(
        slide_page(found, drawing.tables, drawing.pictures(), digest, on_map, reader)
    )


@router.get("/{key}/{result_id}-{number:int}.{ending}")
def field_file(desk: AtDesk, key: SlideKey, result_id: str, number: int, ending: str) -> Response:
    name = f"{result_id}-{number}.{ending}"
    if content := desk.field_files(key, result_id, number).get(name):
        return Response(content, media_type=guess_type(name)[0])
    return Response(status_code=404)
