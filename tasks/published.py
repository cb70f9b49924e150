"""Reading back published rows, and the masks and images behind them."""

import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from sperm_core.errors import InputError
from sperm_core.formats.images import decode_image
from sperm_core.sperm import Shape, Sperm
from tasks.ingest import image_digest
from tasks.store.locations import stored_location
from tasks.store.masks import read_masks
from tasks.store.parquet import Row, decode_rows
from tasks.store.slides import FieldRecord, SlideRecord, all_slides, published_masks
from tasks.store.store import Store, cause
from tasks.store.tables import TABLES, table_path
from tasks.work import fetch


def published_slides(store: Store) -> list[SlideRecord]:
    if slides := all_slides(store):
        return slides
    raise InputError("The store has no slides yet. Fill it with `spermflow run`.")


def published_fields(
    store: Store, slide: SlideRecord
) -> Iterator[tuple[FieldRecord, list[Sperm], Shape]]:
    """Each field that did not fail, with its sperm in the order of their ids."""
    artifact = published_masks(store, slide)
    if artifact is None:
        raise _incomplete(slide)
    for field in slide.fields:
        if field.index is not None and not field.failure:
            yield field, *read_masks(store, artifact, field.index)


def published_rows(store: Store, slide: SlideRecord) -> dict[str, list[Row]]:
    """By table, and all of one result, though a run may be replacing it."""
    key = store.key(slide.slide_id)
    for _ in range(10):
        with suppress(FileNotFoundError, ValueError):
            tables = {name: decode_rows(store.read(table_path(name, key))) for name in TABLES}
            results = {row["result_id"] for rows in tables.values() for row in rows}
            # An empty `sperm` file has no result_id to tell its age by.
            n_sperm = sum(row["n_sperm"] or 0 for row in tables["fields"])
            if len(results) == 1 and n_sperm == len(tables["sperm"]):
                return tables
        time.sleep(0.1)
    raise _incomplete(slide)


def source_image(field: FieldRecord) -> np.ndarray:
    """The image that the field's masks were made from, and never a later one of its name."""
    file = stored_location(field.file)
    try:
        content, _ = fetch(file)
        if image_digest(content, field.plane) != field.digest:
            raise OSError("it has changed")
        return decode_image(content, field.plane)
    except (OSError, InputError) as error:
        raise InputError(
            f"Cannot use {file}: {cause(error)}. Run `spermflow run` on its slide again."
        ) from error


def _incomplete(slide: SlideRecord) -> InputError:
    return InputError(
        f"The store's masks or tables of {slide.slide_id} are incomplete. Run `spermflow run` on "
        "that slide again."
    )
