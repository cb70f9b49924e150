"""The analyses of a store: the current one, named ones beside it, and what they have displaced."""

import re
from dataclasses import replace
from posixpath import basename

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from tasks.storage.locations import Location
from tasks.store import layout
from tasks.store.analysis import read_analysis
from tasks.store.slides import SlideRecord, read_slide
from tasks.store.store import Store, open_store

CURRENT = "current"
NAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?"
_NAME = re.compile(NAME_PATTERN)
_HISTORY = re.compile(r"[0-9a-f]{16}(-\d+)?")


def view(store: Store, name: str = CURRENT) -> Store:
    """Give the same store, showing the analysis of this name, which need not exist yet."""
    return replace(store, analysis="" if name == CURRENT else name)


def name_of(store: Store) -> str:
    return store.analysis or CURRENT


def is_history(store: Store) -> bool:
    """Tell whether it shows displaced results, which no run or verdict changes."""
    return bool(_HISTORY.fullmatch(store.analysis))


def all_analyses(store: Store) -> list[Store]:
    """List the current one, then the named ones, then history."""
    folders = store.objects.list_with_delimiter(layout.ANALYSES)["common_prefixes"]
    others = [view(store, name) for name in map(basename, folders) if _NAME.fullmatch(name)]
    return [view(store), *sorted(others, key=lambda other: (is_history(other), other.analysis))]


def live_analyses(store: Store) -> list[Store]:
    return [shown for shown in all_analyses(store) if not is_history(shown)]


def read_known_slide(store: Store, key: str) -> tuple[Store, SlideRecord | None]:
    """Find a slide, and where it is. A named analysis knows the current one's slides too."""
    record = read_slide(store, key)
    if record or not store.analysis:
        return store, record
    return view(store), read_slide(view(store), key)


def open_analysis(typed_store: Location | str, name: str | None) -> Store:
    return find_analysis(open_store(typed_store), name)


def find_analysis(store: Store, typed: str | None) -> Store:
    """Find an analysis by its name, or else by its id."""
    if typed is None:
        return view(store)
    known = {name_of(shown): shown for shown in all_analyses(store)}
    if typed in known:
        return known[typed]
    for shown in known.values():
        if (analysis := read_analysis(shown)) and analysis.id == typed:
            return shown
    raise InputError(f"The store has no analysis '{typed}'. Give one of {listed(list(known), 20)}.")


def analysis_to_run(store: Store | None, typed: str | None) -> str:
    """Check the name that a run is to write under."""
    if typed is None or typed == CURRENT:
        return CURRENT
    if not _NAME.fullmatch(typed) or _HISTORY.fullmatch(typed):
        raise InputError(
            f"'{typed}' cannot name an analysis. Use up to 64 letters, digits, '-', '_' and '.', "
            "such as strict-2. It must begin and end with a letter or digit, and not be an id."
        )
    # On Windows and macOS the two would be one folder.
    for name in map(name_of, all_analyses(store)) if store else [CURRENT]:
        if name != typed and name.lower() == typed.lower():
            raise InputError(f"'{typed}' is too like the analysis '{name}'. Give another name.")
    return typed
