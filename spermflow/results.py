"""A store's tables as DataFrames, and its fields as pictures."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Part, Sperm
from sperm_core.base.wording import listed
from tasks.publishing.change import caught_up
from tasks.results.changes import Change, Span
from tasks.results.published import published_fields, published_tables, source_image, whole_table
from tasks.store.runs import RunRecord
from tasks.store.slides import read_slide
from tasks.store.store import Store
from tasks.store.tables import DERIVED_TABLES

_ORDER = ("slide_id", "field_id", "sperm_id")
_COLOURS = {
    Part.CYTOPLASM: (204, 121, 167),
    Part.TAIL: (0, 158, 115),
    Part.MIDPIECE: (230, 159, 0),
    Part.NUCLEUS: (0, 114, 178),
    Part.ACROSOME: (213, 94, 0),
    Part.VACUOLE: (240, 228, 66),
}


@dataclass(frozen=True, eq=False, repr=False)
class Field:
    """A field's image and its sperm. A notebook shows it with the parts outlined."""

    image: np.ndarray
    """uint8 RGB."""
    masks: list[Sperm]
    """Each has `.parts`, cropped to `.box`. They are in the order of the rows of `sperm`."""
    sperm: pd.DataFrame
    origin: tuple[int, int] = (0, 0)
    """The x and y of the image's corner in a scan. Only `sperm` is in the scan's pixels."""

    def overlay(self) -> np.ndarray:
        """Draw each part's outline and each `sperm_id` on a copy of the image."""
        picture = self.image.copy()
        for mask, row in zip(self.masks, self.sperm.itertuples(), strict=True):
            corner = mask.left, mask.top
            for part, colour in _COLOURS.items():
                inside = mask.mask(part).view(np.uint8)
                rings, _ = cv2.findContours(
                    inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE, offset=corner
                )
                cv2.drawContours(picture, rings, -1, colour)
            head = (
                np.subtract((row.head_x_px, row.head_y_px), self.origin)
                if pd.notna(row.head_x_px)
                else corner
            )
            at = round(head[0]), round(head[1])
            for colour, thickness in (((0, 0, 0), 4), ((255, 255, 255), 1)):
                cv2.putText(picture, str(row.sperm_id), at, 0, 0.5, colour, thickness, cv2.LINE_AA)
        return picture

    def _repr_png_(self) -> bytes:
        return cv2.imencode(".png", self.overlay()[..., ::-1])[1].tobytes()


class Results:
    """What a store has published. Each table is read when it is first used, and then kept."""

    def __init__(self, store: Store, record: RunRecord | None = None) -> None:
        self._store = store
        self.record = record
        """Of the run that gave them, with its `notes` and `problems`. None after `open`."""

    def __repr__(self) -> str:
        chosen = f", analysis={self._store.analysis!r}" if self._store.analysis else ""
        return f"spermflow.open({str(self._store.root)!r}{chosen})"

    @cached_property
    def samples(self) -> pd.DataFrame:
        """One row for each sample, with its slides pooled."""
        return self.table("samples")

    @cached_property
    def problems(self) -> pd.DataFrame:
        """One row for each slide or field that has no result, with the cause and the remedy."""
        return self.table("problems")

    @cached_property
    def slides(self) -> pd.DataFrame:
        """One row for each slide."""
        return self.table("slides")

    @cached_property
    def fields(self) -> pd.DataFrame:
        """One row for each field."""
        return self.table("fields")

    @cached_property
    def sperm(self) -> pd.DataFrame:
        """One row for each sperm."""
        return self.table("sperm")

    def table(self, name: str) -> pd.DataFrame:
        """Read a table as it is now, with the sample sheet's columns at the end.

        Parameters
        ----------
        name
            `slides`, `fields` or `sperm`; or `samples` or `problems`, which have no such columns.
        """
        store = caught_up(self._store)
        if name in DERIVED_TABLES:
            return whole_table(store, name).to_pandas(maps_as_pydicts="strict")
        frame = _frame(whole_table(store, name))
        slides = frame if name == "slides" else _frame(whole_table(store, "slides"))
        sheet = pd.DataFrame(slides["metadata"].tolist(), slides["slide_id"])
        if "sample_id" in frame:
            sheet = sheet.drop(columns="sample_id", errors="ignore")
        # A sheet may well have a column such as `flags` or `status`.
        sheet.columns = [f"sheet_{column}" if column in frame else column for column in sheet]
        frame = frame.drop(columns="metadata", errors="ignore")
        return frame if sheet.empty else frame.join(sheet, on="slide_id")

    def changes(
        self, since: str | None = None, slide: str | None = None, sample: str | None = None
    ) -> tuple[pd.DataFrame, str]:
        """List the store's changes in order, as `spermflow changes` does, and give the next cursor.

        Parameters
        ----------
        since
            A cursor that an earlier call gave. By default all changes are listed.
        slide, sample
            Only those of this `slide_id` or `sample_id`.
        """
        span = Span.since(self._store, since)
        rows = list(map(vars, span.changes(slide, sample)))
        return pd.DataFrame(rows, columns=list(Change.__annotations__)), span.cursor

    def field(self, slide_id: str, field_id: str) -> Field:
        """Read a field's image and masks.

        Parameters
        ----------
        slide_id, field_id
            As in the `fields` table.

        Raises
        ------
        InputError
            If there is no such field, if it failed, or if its image has moved or changed.
        """
        slide = read_slide(self._store, self._store.key(slide_id))
        if slide is None:
            raise InputError(f"The store has no slide '{slide_id}'. Give a slide_id from `slides`.")
        by_id = {field.field_id: field for field in slide.fields}
        if field_id not in by_id:
            raise InputError(f"{slide_id} has no field '{field_id}'. It has {listed(list(by_id))}.")
        if failure := by_id[field_id].failure:
            raise InputError(f"Field {field_id} of {slide_id} failed: {failure.message}")
        only_it = slide.model_copy(update={"fields": [by_id[field_id]]})
        ((field, masks, _),) = published_fields(self._store, only_it)
        sperm = published_tables(self._store, slide)["sperm"].to_pandas()
        origin = field.tile.box[:2] if field.tile else (0, 0)
        return Field(source_image(field), masks, sperm[sperm["field_id"] == field_id], origin)


def _frame(table: pa.Table) -> pd.DataFrame:
    order = [(name, "ascending") for name in _ORDER if name in table.column_names]
    return table.sort_by(order).to_pandas(maps_as_pydicts="strict")
