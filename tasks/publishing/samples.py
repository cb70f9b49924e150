"""The `samples` table: one file for each sample, pooled from its slides' rows."""

from collections import defaultdict
from collections.abc import Iterator

from sperm_core.grade.results import SlideFlag
from sperm_core.grade.sample import Replicate, pool
from tasks.publishing.read import has_derived_tables, read_all_rows
from tasks.storage.parquet import Row, encode_rows
from tasks.store.layout import members_folder, table_path
from tasks.store.slides import SlideRecord
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS


def join_sample(store: Store, slide: SlideRecord) -> None:
    """Note the slide as a member. One that is its own sample is found without."""
    if slide.sample != slide.slide_id:
        store.write(_member_path(store, slide.sample, slide.slide_id), b"")


def leave_sample(store: Store, sample_id: str, slide_id: str) -> None:
    """Call this once the slide's row is gone, or names another sample."""
    refresh_sample(store, sample_id)
    store.delete(_member_path(store, sample_id, slide_id))


def refresh_sample(store: Store, sample_id: str) -> None:
    """Write its row again. Looking once more afterwards makes the last of several writers right."""
    path, row = table_path("samples", store.key(sample_id)), _pool_members(store, sample_id)
    while True:
        if row is None:
            store.delete(path)
        else:
            store.publish(path, encode_rows([row], SCHEMAS["samples"]))
        written, row = row, _pool_members(store, sample_id)
        if row == written:
            return


def read_samples(store: Store) -> Iterator[Row]:
    """Read the table, in no order. For a format 1 store it is worked out from `slides`."""
    if has_derived_tables(store):
        return read_all_rows(store, "samples")
    by_sample = defaultdict(list)
    for row in read_all_rows(store, "slides"):
        by_sample[row["sample_id"]].append(as_replicate(row))
    return (_row(sample_id, slides) for sample_id, slides in by_sample.items())


def _pool_members(store: Store, sample_id: str) -> Row | None:
    key = store.key(sample_id)
    keys = {key, *(path.rpartition("/")[2] for path, _ in store.walk(members_folder(key)))}
    rows = [row for row in read_all_rows(store, "slides", keys) if row["sample_id"] == sample_id]
    return _row(sample_id, list(map(as_replicate, rows))) if rows else None


def as_replicate(slide: Row) -> Replicate:
    return Replicate(
        slide_id=slide["slide_id"],
        n_normal=slide["n_normal"],
        n_assessed=slide["n_assessed"],
        has_figure=slide["percent_normal"] is not None,
        is_duplicate=SlideFlag.DUPLICATE_SLIDE in slide["flags"],
        analysis_id=slide["analysis_id"],
        is_reviewed=bool(slide.get("reviewed_by")),
        n_effective=slide.get("n_effective"),
    )


def _row(sample_id: str, slides: list[Replicate]) -> Row:
    pooled = vars(pool(slides))
    lists = {name: list(pooled[name]) for name in ("slide_ids", "flags")}
    return {"sample_id": sample_id, **pooled, **lists}


def _member_path(store: Store, sample_id: str, slide_id: str) -> str:
    return f"{members_folder(store.key(sample_id))}/{store.key(slide_id)}"
