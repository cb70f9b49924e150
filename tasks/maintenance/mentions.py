"""Taking a slide's names out of the records of runs."""

import json
import re
from collections.abc import Iterator
from functools import cache
from posixpath import basename
from typing import Any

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
        self._is_stored = cache(lambda other: store.size(slide_path(store.key(other))) is not None)

    def runs(self) -> Iterator[tuple[str, bytes]]:
        """Each record that names the slide, and what it is without."""
        for path, before in self._records(layout.RUNS):
            after = {name: self._without(name, value) for name, value in before.items()}
            if after != before:
                yield path, json.dumps(after, indent=1).encode()

    def is_listed(self) -> bool:
        """Whether a run met a slide of just this id, though it may never have been published."""
        return any(
            self._slide_id
            in (*run.get("waiting", ()), *(problem["slide_id"] for problem in run["problems"]))
            for _, run in self._records(layout.RUNS)
        )

    def stored_as(self) -> str | None:
        """The id under which the store keeps the folder that runs asked for by this one."""
        said = re.compile(rf"The store knows {re.escape(self._slide_id)} as (.+), and keeps it")
        found = (
            said.search(note) for _, run in self._records(layout.RUNS) for note in run["notes"]
        )
        return next((match[1] for match in found if match and self._is_stored(match[1])), None)

    def requests(self) -> Iterator[str]:
        """Those that wait for a worker, and name the slide's folder."""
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

    def _without(self, name: str, value: Any) -> Any:
        if name == "input":
            return self._hidden(value)
        if name == "notes":
            return [note for note in value if not self._pattern.search(note)]
        if name == "problems":
            others = (problem for problem in value if not self._is_it(problem["slide_id"]))
            return [problem | {"message": self._hidden(problem["message"])} for problem in others]
        if name in ("published", "waiting"):
            return [slide_id for slide_id in value if not self._is_it(slide_id)]
        return value

    def _hidden(self, text: str) -> str:
        return REMOVED if self._pattern.search(text) else text

    def _is_it(self, slide_id: str) -> bool:
        """A run with another prefix or INPUT asked for the same folder under another id."""
        is_alike = basename(slide_id) == basename(self._slide_id)
        return slide_id == self._slide_id or (is_alike and not self._is_stored(slide_id))


def _as_pattern(name: str) -> str:
    before = r"(?<![\w-])" if len(name) > _SHORT else r"(?:^(?=\S+: )|/|knows | as )"
    # The name may begin that of a label file.
    after = r"(?:(?![\w-])|[_-][\w-]*\.(?i:json|png)\b)"
    return rf"{before}{re.escape(name)}{after}"
