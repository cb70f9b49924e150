"""The pictures of one sperm, as the app shows them."""

from functools import lru_cache

import numpy as np

from sperm_core.base.sperm import Sperm
from spermflow.report.pictures import SpermPicture, data_url, draw_sperm, view_jpeg
from spermflow.report.templating import templates
from tasks.results.published import incomplete, source_image
from tasks.review.open_slide import OpenSlide
from tasks.stages import untangle
from tasks.store.slides import FieldRecord

TEMPLATES = templates("spermflow.review")


def card_html(slide: OpenSlide, place: int, is_blind: bool) -> str:
    """Draw both views. A blind card holds nothing that the engine found."""
    image, sperm = _picture(slide, place)
    return TEMPLATES.get_template("card.html").render(
        sperm=sperm,
        head_url=data_url(view_jpeg(image, sperm.head)),
        whole_url=data_url(view_jpeg(image, sperm.whole)),
        head_at=sperm.whole.to_view @ [*sperm.centre, 1],
        row=None if is_blind else slide.engine_rows[place],
    )


def head_jpeg(slide: OpenSlide, place: int) -> bytes:
    image, sperm = _picture(slide, place)
    return view_jpeg(image, sperm.head)


def _picture(slide: OpenSlide, place: int) -> tuple[np.ndarray, SpermPicture]:
    row = slide.engine_rows[place]
    field, image, masks = _field(slide, row["field_id"])
    of_field = [other for other in slide.engine_rows if other["field_id"] == row["field_id"]]
    return image, draw_sperm(
        masks[of_field.index(row)], field.in_own_pixels(row), slide.record.um_per_px
    )


@lru_cache(maxsize=4)
def _field(slide: OpenSlide, field_id: str) -> tuple[FieldRecord, np.ndarray, list[Sperm]]:
    field = next(field for field in slide.record.fields if field.field_id == field_id)
    artifact = slide.record.artifacts[untangle.NAME]
    assert field.index is not None
    try:
        masks, _ = untangle.read_masks(slide.store, artifact, field.index)
    except FileNotFoundError:
        raise incomplete(slide.record) from None
    return field, source_image(field), masks
