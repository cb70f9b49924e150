"""Taking a slide's names out of the records of runs."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath
from posixpath import basename
from typing import Any

from tasks.storage.locations import stored_location
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.layout import slide_path
from tasks.store.runs import REMOVED
from tasks.store.slides import SlideRecord
from tasks.store.store import Store

_SHORT = 3
"""A name such as `a` or `12` is also a word, and counts only where a name would stand."""


class Mentions:
    def __init__(self, store: Store, slide_id: str, record: SlideRecord | None) -> None:
        self._store, self._slide_id = store, slide_id
        names = {slide_id, basename(slide_id), basename(record.location) if record else ""} - {""}
        self._pattern = re.compile("|".join(map(_as_pattern, names)))
        self._folder = re.compile(_as_pattern(record.location if record else slide_id))
        self._location = record.location if record else None
        whole_id = rf"(?<![\w/-]){_as_pattern(slide_id)}"
        self._in_full = re.compile(f"{whole_id}|{self._folder.pattern}" if record else whole_id)
        self._is_stored = cache(lambda other: store.size(slide_path(store.key(other))) is not None)

    def runs(self) -> Iterator[tuple[str, bytes]]:
        """Yield each record that names the slide, and what it is without."""
        for path, before in self._records(layout.RUNS):
            after = self._without(before)
            if after != before:
                yield path, json.dumps(after, indent=1).encode()

    def problem_without(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Take the slide out of a row of `problems`, or give None if the row is about it."""
        problem = {"slide_id": row["slide_id"], "message": f"{row['cause']} {row['remedy']}"}
        after = self._without({"input": row["input"], "notes": [], "problems": [problem]})
        if not after["problems"]:
            return None
        row = row | {"input": after["input"]}
        if after["problems"] != [problem]:
            row |= {"cause": REMOVED, "remedy": "Run it again.", "path": None}
        return row

    def is_listed(self) -> bool:
        """Tell whether a run met a slide of just this id, even one that was never published."""
        return any(self._slide_id in _slides_of(run) for _, run in self._records(layout.RUNS))

    def stored_as(self) -> str | None:
        """Give the id under which the store keeps the folder that runs asked for by this one."""
        said = re.compile(rf"The store knows {re.escape(self._slide_id)} as (.+), and keeps it")
        found = (
            said.search(note) for _, run in self._records(layout.RUNS) for note in run["notes"]
        )
        return next((match[1] for match in found if match and self._is_stored(match[1])), None)

    def under_former_ids(self, seen: frozenset[str] = frozenset()) -> list["Mentions"]:
        """Follow its renames back, the oldest first, past any id that another slide has now."""
        said = re.compile(rf"{re.escape(self._slide_id)}: It was (.+), and was renamed\.")
        notes = (note for _, run in self._records(layout.RUNS) for note in run["notes"])
        seen |= {self._slide_id}
        former = {match[1] for note in notes if (match := said.fullmatch(note))} - seen
        found = []
        for slide_id in sorted(former):
            earlier = Mentions(self._store, slide_id, None)
            found += earlier.under_former_ids(seen)
            if not self._is_stored(slide_id):
                found.append(earlier)
        return found

    def requests(self) -> Iterator[str]:
        """List the requests that wait for a worker, and name the slide's folder."""
        for path, request in self._records(layout.REQUESTS):
            if self._folder.search(json.dumps(request, ensure_ascii=False)):
                yield path

    def _records(self, folder: str) -> Iterator[tuple[str, Any]]:
        paths = list(self._store.records(folder))
        contents = overlapped(self._store.root, self._store.read, paths)
        for path, data in zip(paths, contents, strict=True):
            try:
                yield path, json.loads(data)
            except ValueError as error:
                raise self._store.damaged(path) from error

    def _without(self, run: dict[str, Any]) -> dict[str, Any]:
        def is_it(slide_id: str) -> bool:
            return self._is_it(slide_id, run)

        def names_it(text: str, about: str) -> bool:
            """Tell by the whole name, in what is said about another folder of the same name."""
            folders = [str(path) for path in (PurePosixPath(about), *PurePosixPath(about).parents)]
            is_namesake = self._pattern.search(f"{about}: ") and not any(map(is_it, folders))
            return bool((self._in_full if is_namesake else self._pattern).search(text))

        after = run | {
            "notes": [note for note in run["notes"] if not names_it(note, _subject(note))],
            "problems": [
                problem | {"message": REMOVED}
                if names_it(problem["message"], problem["slide_id"])
                else problem
                for problem in run["problems"]
                if not is_it(problem["slide_id"])
            ],
        }
        for name in {"published", "waiting"} & run.keys():
            after[name] = [slide_id for slide_id in run[name] if not is_it(slide_id)]
        met = _slides_of(run)
        is_of_others = met and not any(map(is_it, met)) and not self._folder.search(run["input"])
        if self._pattern.search(run["input"]) and not is_of_others:
            after["input"] = REMOVED
        return after

    def _is_it(self, slide_id: str, run: dict[str, Any]) -> bool:
        """Tell whether an id is its own. Another prefix or INPUT gives its folder another id."""
        if slide_id == self._slide_id:
            return True
        is_inside = slide_id.startswith(f"{self._slide_id}/")
        if not (is_inside or basename(slide_id) == basename(self._slide_id)):
            return False
        if is_inside or self._is_stored(slide_id):
            return not self._is_stored(slide_id)
        if self._location is None:
            shorter, longer = sorted((slide_id, self._slide_id), key=len)
            return longer.endswith(f"/{shorter}")
        said = f"The store knows {slide_id} as {self._slide_id},"
        given, parts = stored_location(run["input"]), slide_id.split("/")
        places = (given / "/".join(parts[n_prefix:]) for n_prefix in range(len(parts) + 1))
        is_there = any(str(place.resolve()) == self._location for place in places)
        return is_there or any(note.startswith(said) for note in run["notes"])


def _slides_of(run: dict[str, Any]) -> list[str]:
    failed = (problem["slide_id"] for problem in run["problems"])
    return [*run.get("waiting", ()), *run.get("published", ()), *failed]


def _subject(note: str) -> str:
    """Give the slide that a note is about, or nothing."""
    if alias := re.match("The store knows .+ as (.+), and keeps it", note):
        return alias[1]
    subject, colon, _ = note.partition(": ")
    return subject if colon and " /" not in subject else ""


def _as_pattern(name: str) -> str:
    before = r"(?<![\w-])" if len(name) > _SHORT else r"(?:^(?=\S+: )|/|knows | as )"
    # The name may begin that of a label file.
    after = r"(?:(?![\w-])|[_-][\w-]*\.(?i:json|png)\b)"
    return rf"{before}{re.escape(name)}{after}"
