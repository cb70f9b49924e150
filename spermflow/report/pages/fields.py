"""A slide's pictures: for each field a JPEG, and a script that holds its sperm.

The slide's page loads a script only when it shows one of that field's sperm, so a page of
thousands opens as quickly as a page of ten. A browser reads scripts from a disk, but not JSON.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Shape, Sperm
from sperm_core.geometry.resample import resize, scaled_shape
from spermflow.console.words import term
from spermflow.report.pictures import data_url, draw_sperm, encode_jpeg, scale_bar, view_jpeg
from spermflow.report.templating import macros
from spermflow.report.verdicts import verdict
from tasks.results.published import published_fields, source_image
from tasks.storage.parquet import Row
from tasks.storage.threads import in_threads
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import Store

N_EXAMPLES = 6
_N_NORMAL_EXAMPLES = 2
_FINEST_UM_PER_PX = 0.05
_JPEG_MAX_SIDE = 16_000
_MACROS = macros("field.html")


class Pictures(BaseModel):
    """What was drawn for one result of a slide."""

    digest: str
    """Begins the name of each file, so that no page can show another result's pictures."""
    examples: list[str] = []
    """HTML, for the sample's page."""
    missing_files: list[str] = []
    n_corrected_fields: int
    field_flags: dict[str, int]
    """The number of fields that have each."""


def write_pictures(
    store: Store,
    slide: SlideRecord,
    tables: dict[str, list[Row]],
    folder: str,
    digest: str,
    n_threads: int = 1,
) -> Pictures:
    """Write `<digest>-<number>.js` for each row of `fields`, and `.jpg` if it has an image."""
    fields = {row["field_id"]: (number, row) for number, row in enumerate(tables["fields"], 1)}
    rows_by_field = defaultdict(list)
    for row in tables["sperm"]:
        rows_by_field[row["field_id"]].append(row)
    examples = {_place(row): "" for row in _choose_examples(tables["sperm"])}

    def write_script(number: int, parts: dict[str, Any]) -> None:
        script = f"fieldLoaded({number},{json.dumps(parts)})"
        store.write(f"{folder}/{digest}-{number}.js", script.encode())

    def write_field(published: tuple[FieldRecord, list[Sperm], Shape]) -> str | None:
        """Give the name of its image if that is missing."""
        record, cells, shape = published
        number, field = fields[record.field_id]
        image, href = None, None
        with suppress(InputError):
            image, href = source_image(record), f"{digest}-{number}.jpg"
        if image is not None:
            store.write(f"{folder}/{href}", _field_jpeg(image, shape, slide.um_per_px))
        drawn, sperm = [], {}
        for cell, row in zip(cells, rows_by_field[record.field_id], strict=True):
            picture = draw_sperm(cell, record.in_own_pixels(row), slide.um_per_px)
            head = None if image is None else data_url(view_jpeg(image, picture.head))
            drawn.append((row, picture))
            sperm[row["sperm_id"]] = _MACROS.sperm(row, picture, head, href, shape)
            if head and _place(row) in examples:
                examples[_place(row)] = _MACROS.example(row, picture, head)
        bar = scale_bar(shape[1] * slide.um_per_px, shape[1])
        view = _MACROS.field(field, drawn, href, bar, slide.um_per_px, record.tile)
        write_script(number, {"field": view, "sperm": sperm})
        return record.file_name if image is None else None

    outcomes = in_threads(n_threads, write_field, published_fields(store, slide))
    missing_files = list(filter(None, outcomes))
    for number, field in fields.values():
        if field["status"] != "ok":
            write_script(number, {"field": _MACROS.failed_field(field), "sperm": {}})
    return Pictures(
        digest=digest,
        examples=[str(html) for html in examples.values() if html],
        missing_files=missing_files,
        n_corrected_fields=sum(row["mask_source"] == "labels" for row in tables["fields"]),
        field_flags=Counter(flag for row in tables["fields"] for flag in row["flags"]),
    )


def _field_jpeg(image: np.ndarray, shape: Shape, um_per_px: float) -> bytes:
    shown_um = max(um_per_px, _FINEST_UM_PER_PX, um_per_px * max(shape) / _JPEG_MAX_SIDE)
    return encode_jpeg(resize(image, scaled_shape(shape, um_per_px, shown_um)))


def _choose_examples(rows: list[Row]) -> list[Row]:
    """Take the most normal sperm, and a plain case of each common defect of head or midpiece."""
    normal = [row for row in rows if verdict(row) == "normal"]
    chosen = sorted(normal, key=lambda row: -(row["normality"] or 0))[:_N_NORMAL_EXAMPLES]
    abnormal = [row for row in rows if verdict(row) == "abnormal"]
    abnormal.sort(key=lambda row: (len(row["defects"]), row["normality"] or 0))
    defects = (name for row in abnormal for name in row["defects"])
    in_view = Counter(name for name in defects if term("defect", name).part != "tail")
    for defect, _ in in_view.most_common():
        fitting = (row for row in abnormal if defect in row["defects"] and row not in chosen)
        if example := next(fitting, None):
            chosen.append(example)
    return chosen[:N_EXAMPLES]


def _place(row: Row) -> tuple[str, int]:
    return row["field_id"], row["sperm_id"]
