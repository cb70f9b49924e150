"""When each named source last delivered, even if its files have since been moved away."""

from datetime import UTC, datetime

from pydantic import BaseModel

from tasks.store import layout
from tasks.store.analyses import CURRENT
from tasks.store.layout import record_path
from tasks.store.runs import RunRecord
from tasks.store.store import Store


class Delivery(BaseModel):
    source: str
    last_delivery: str | None = None
    last_run_id: str
    first_run_at: str | None = None
    silent_after_days: float | None = None


def as_time(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat("T", "seconds")


def note_delivery(store: Store, run: RunRecord, silent_after_days: float | None) -> None:
    """Note the run of a named source, and give it the last delivery that is known."""
    if not run.source or run.analysis_name != CURRENT:
        return
    path = record_path(layout.DELIVERIES, store.key(run.source))
    known = store.load(path, Delivery)
    times = run.last_delivery, known.last_delivery if known else None
    run.last_delivery = max(filter(None, times), default=None)
    delivery = Delivery(
        source=run.source,
        last_delivery=run.last_delivery,
        last_run_id=run.run_id,
        first_run_at=(known and known.first_run_at) or run.started_at,
        silent_after_days=silent_after_days,
    )
    store.save(path, delivery)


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
