"""A person's signature on a sample's result. It freezes what was signed, and is never changed."""

from pydantic import BaseModel

from tasks.storage.parquet import Row
from tasks.store import layout
from tasks.store.history.versions import History
from tasks.store.store import Store


class Signature(BaseModel):
    """It counts once a version of the sample's first slide names its file."""

    by: str
    at: str
    reason: str | None
    number: int
    """1 for the sample's first. Each later one is an amendment."""
    sample: Row
    """Its row of `samples`, just before."""
    slide_keys: list[str]
    version: int
    bundle: str = ""
    """In FHIR. It is kept as text, so that no later release words it differently."""


def read_signatures(store: Store, sample_key: str) -> list[Signature]:
    """Read those of a sample, from the first to the last."""
    found = []
    for path in store.records(f"{layout.SIGNATURES}/{sample_key}"):
        if signature := store.load(path, Signature):
            version = History(store, signature.slide_keys[0]).earlier(signature.version)
            found += [signature] if version and version.signature == path else []
    return sorted(found, key=lambda signature: (signature.number, signature.at))
