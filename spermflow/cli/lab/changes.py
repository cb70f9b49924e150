import json

from spermflow.cli import Json, Since, StorePath
from spermflow.console.terminal import say


def changes(
    store: StorePath,
    /,
    *,
    since: Since = None,
    slide: str | None = None,
    sample: str | None = None,
    as_json: Json = False,
) -> None:
    """List each change to a store's results once and in order, with who made it.

    Example: `spermflow changes results --sample p17`

    Parameters
    ----------
    slide
        Only those of this `slide_id`.
    sample
        Only those of this `sample_id`.
    as_json
        Print `changes` and the next `cursor` as JSON.
    """
    from spermflow.report.templating import percent
    from tasks.results.changes import Span
    from tasks.store.store import open_store

    span = Span.since(open_store(store), since)
    found = span.changes(slide, sample)
    if as_json:
        print(json.dumps({"changes": list(map(vars, found)), "cursor": span.cursor}))
        return
    for change in found:
        name = change.sample_id if change.kind == "signed" else change.slide_id
        parts = [change.at, change.kind, name or f"a removed slide ({change.slide_key})"]
        parts += [f"in {change.analysis}"] if change.analysis not in (None, "current") else []
        if name:
            parts.append(
                f"{percent(change.percent_normal_before)} -> {percent(change.percent_normal)}%"
            )
        parts.append(f"by {change.by}" + (f" ({change.user})" if change.by != change.user else ""))
        say("  ".join([*parts, *filter(None, [change.reason])]))
    say(f"Cursor: {span.cursor}")
