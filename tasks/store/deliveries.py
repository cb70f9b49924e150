"""When each named source last delivered, even if its files have since been moved away."""

from datetime import UTC, datetime

from pydantic import BaseModel

from tasks.store import layout
from tasks.store.layout import record_path
from tasks.store.store import Store


class Delivery(BaseModel):
    source: str
    last_delivery: str | None = None
    last_run_id: str


def as_time(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat("T", "seconds")


def note_delivery(store: Store, source: str, run_id: str, newest: str | None) -> str | None:
    """Give the later of `newest` and what was known."""
    path = record_path(layout.DELIVERIES, store.key(source))
    known = store.load(path, Delivery)
    last = max(filter(None, [newest, known.last_delivery if known else None]), default=None)
    store.save(path, Delivery(source=source, last_delivery=last, last_run_id=run_id))
    return last


def all_deliveries(store: Store) -> list[Delivery]:
    found = store.load_all(store.records(layout.DELIVERIES), Delivery)
    return sorted(found, key=lambda delivery: delivery.source)


def describe_delivery(last_delivery: str | None) -> str:
    if last_delivery is None:
        return "never"
    when = datetime.fromisoformat(last_delivery)
    hours = max(0, (datetime.now(UTC) - when).total_seconds() / 3600)
    age = f"{hours:.0f} h" if hours < 48 else f"{hours / 24:.0f} days"
    return f"{when:%Y-%m-%d %H:%M} UTC ({age} ago)"
