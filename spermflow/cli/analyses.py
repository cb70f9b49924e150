import json

from sperm_core.base.wording import counted
from spermflow.cli import Json, StorePath
from spermflow.console.terminal import say, warn


def analyses(
    store: StorePath,
    /,
    *,
    make_current: str | None = None,
    as_json: Json = False,
) -> None:
    """List a store's analyses: the current one, named ones, and results that were replaced.

    Example: `spermflow analyses results --make-current strict`

    Parameters
    ----------
    make_current
        Copy this named analysis into `tables/`. Nothing is computed, and what it replaces is kept.
    as_json
        Print the list as JSON.
    """
    from tasks.maintenance.analyses import list_analyses
    from tasks.maintenance.analyses import make_current as promote
    from tasks.store.analyses import find_analysis
    from tasks.store.store import open_store

    opened = open_store(store)
    if make_current is not None:
        n_slides, n_others = promote(find_analysis(opened, make_current), on_wait=warn)
        warn(f"{make_current} is now the current analysis, with {counted(n_slides, 'slide')}.")
        if n_others:
            warn(
                f"It lacks {counted(n_others, 'slide')}, whose rows stay as they were. A run over "
                "them brings them up to date."
            )
    entries = list(list_analyses(opened))
    if as_json:
        print(json.dumps([vars(entry) for entry in entries], indent=2))
        return
    for entry in entries:
        kind = {"named": " (named)", "history": " (replaced)", "current": ""}[entry.kind]
        facts = [counted(entry.n_slides, "slide")]
        if entry.analysis_id:
            facts += [f"id {entry.analysis_id}", f"engine {entry.engine}"]
        facts += [f"{name}={value}" for name, value in entry.settings.items()]
        say(f"{entry.name}{kind}: {', '.join(facts)}")
