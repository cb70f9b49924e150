"""The findings of `health` that a person has accepted. They hold no names of sources or slides."""

from pydantic import BaseModel

from tasks.store import layout
from tasks.store.store import Store, encode


class Acceptance(BaseModel):
    finding_id: str
    source_key: str
    measure: str | None
    first_event: int
    """For a drift: the new baseline begins with the slide that this event of the log published."""
    by: str
    at: str
    reason: str | None


def add_acceptance(store: Store, acceptance: Acceptance) -> None:
    store.create(layout.record_path(layout.ACCEPTED, acceptance.finding_id), encode(acceptance))


def read_acceptances(store: Store) -> list[Acceptance]:
    return list(store.load_all(store.records(layout.ACCEPTED), Acceptance))
