"""A batch's input may name a patient, so it waits in the store, and Prefect gets only a key."""

import secrets

from pydantic import BaseModel

from deployments.sources_file import Source, SourcesFile, inputs_overlap
from sperm_core.base.errors import InputError
from tasks.store import layout
from tasks.store.analyses import CURRENT
from tasks.store.layout import record_path
from tasks.store.store import Store

KEY_PATTERN = "^[0-9a-f]{20}$"


class Batch(BaseModel):
    source: Source
    replace: bool = False
    analysis: str = CURRENT


def check_apart(batch: Batch, file: SourcesFile) -> None:
    """Refuse a batch that overlaps a source, which alone gives its slides ids and pixel size."""
    for name, source in file.sources.items():
        if inputs_overlap(batch.source, source):
            raise InputError(
                f"That input overlaps the source {name}. Sweep it now instead: prefect deployment "
                f"run sweep/spermflow --param 'sources=[\"{name}\"]' --param settle_minutes=0"
            )


def save_batch(store: Store, batch: Batch) -> str:
    key = secrets.token_hex(10)
    store.save(record_path(layout.REQUESTS, key), batch)
    return key


def load_batch(store: Store, key: str) -> Batch | None:
    return store.load(record_path(layout.REQUESTS, key), Batch)


def delete_batch(store: Store, key: str) -> None:
    store.delete(record_path(layout.REQUESTS, key))
