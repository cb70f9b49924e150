"""The pictures of one sperm, as the app shows them."""

import threading
from dataclasses import dataclass

from spermflow.report.pages.fields import field_jpeg, masks_of
from spermflow.report.pictures import SpermPicture, data_url, draw_sperm, view_jpeg
from spermflow.report.templating import render
from tasks.results.published import source_image
from tasks.review.open_slide import OpenSlide

_MOST_KEPT = 1000
_PIXELS_PER_SPERM = 1_000_000
"""Reading so many takes about as long as drawing a sperm."""


@dataclass(frozen=True)
class _Card:
    sperm: SpermPicture
    head_jpeg: bytes
    whole_jpeg: bytes
    shape: tuple[int, int]


_kept: dict[tuple[str, str, int], _Card] = {}
"""By slide, version and place, from the oldest to the newest."""
_lock = threading.Lock()


def card_html(slide: OpenSlide, place: int, is_blind: bool) -> str:
    """Draw both views. A blind card holds nothing that the engine found."""
    card = _card(slide, place)
    row, query = slide.engine_rows[place], f"slide={slide.key}&version={slide.version}"
    limits = slide.record.thresholds
    return render(
        "card.html",
        sperm=card.sperm,
        head_url=data_url(card.head_jpeg),
        whole_url=data_url(card.whole_jpeg),
        field=(f"api/field?{query}&place={place}&kind=blind", card.shape),
        head_at=card.sperm.whole.to_view @ [*card.sperm.centre, 1],
        row=None if is_blind else row,
        cut_off=limits.get("min_normality") if limits.get("method") == "score" else None,
        number=slide.field_numbers[row["field_id"]],
    ).decode()


def whole_field_jpeg(slide: OpenSlide, place: int) -> bytes:
    shape = _card(slide, place).shape
    return field_jpeg(source_image(slide.field_of(place)), shape, slide.record.um_per_px)


def head_jpeg(slide: OpenSlide, place: int) -> bytes:
    return _card(slide, place).head_jpeg


def _card(slide: OpenSlide, place: int) -> _Card:
    if card := _kept.get((slide.key, slide.version, place)):
        return card
    # One image at a time, since a page may ask for dozens and each may be large.
    with _lock:
        drawn = _draw_from_field(slide, place)
        _kept.update({(slide.key, slide.version, at): card for at, card in drawn.items()})
        for oldest in list(_kept)[:-_MOST_KEPT]:
            del _kept[oldest]
    return drawn[place]


def _draw_from_field(slide: OpenSlide, place: int) -> dict[int, _Card]:
    """Draw a sperm and the next ones of its field: the more, the longer that takes to read."""
    rows, field = slide.engine_rows, slide.field_of(place)
    masks, (height, width) = masks_of(slide.store, slide.record, field)
    image = source_image(field)
    of_field = (at for at, row in enumerate(rows) if row["field_id"] == field.field_id)
    mask_of = dict(zip(of_field, masks, strict=True))
    in_order = [at for at in slide.order if at in mask_of]
    later = in_order[in_order.index(place) + 1 :] if place in in_order else []
    drawn = {}
    for at in [place, *later[: height * width // _PIXELS_PER_SPERM]]:
        sperm = draw_sperm(mask_of[at], field.in_own_pixels(rows[at]), slide.record.um_per_px)
        drawn[at] = _Card(
            sperm, view_jpeg(image, sperm.head), view_jpeg(image, sperm.whole), (height, width)
        )
    return drawn
