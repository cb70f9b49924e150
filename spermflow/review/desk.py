"""What the app keeps at hand between requests, so that no key press reads the whole store."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial

from sperm_core.base.errors import InputError
from tasks.publishing.upgrade import apply_verdicts, follow
from tasks.review.open_slide import CHANGED, OpenSlide
from tasks.storage.locations import STORAGE_ERRORS, cause
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.slides import read_slide
from tasks.store.store import Store

_MOST_OPEN_SLIDES = 12
_LEAST_PAUSE_S, _PAUSE_PER_SPERM_S = 2.0, 0.01
"""Writing a large slide's tables takes a moment, which must not fall between two key presses."""


class Desk:
    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self.store, self._warn = store, warn
        self._open: OrderedDict[tuple[str, str], OpenSlide] = OrderedDict()
        self._changed: set[str] = set()
        self._timer: threading.Timer | None = None
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._slide_id = lru_cache(maxsize=None)(partial(_slide_id, store))
        # An earlier app may have been killed.
        self.write_now(everywhere=True)

    def slide_keys(self) -> list[str]:
        return list(self.store.record_keys(layout.SLIDES))

    def slide_ids(self) -> dict[str, str]:
        """Give each slide's id by its key. Only those of new slides are read."""
        keys = self.slide_keys()
        return dict(zip(keys, overlapped(self.store.root, self._slide_id, keys), strict=True))

    def current(self, slide_key: str) -> OpenSlide:
        """Open the result that the store has now."""
        record = read_slide(self.store, slide_key)
        return self.slide(slide_key, record.engine_result_id if record else "")

    def slide(self, slide_key: str, version: str) -> OpenSlide:
        """Open the result that a page shows. A run may have replaced it since."""
        with self._lock:
            if (slide_key, version) in self._open:
                self._open.move_to_end((slide_key, version))
                return self._open[slide_key, version]
        opened = OpenSlide(self.store, slide_key)
        if opened.version != version:
            raise InputError(CHANGED)
        with self._lock:
            opened = self._open.setdefault((slide_key, version), opened)
            if len(self._open) > _MOST_OPEN_SLIDES:
                self._open.popitem(last=False)
        return opened

    def write_soon(self, slide: OpenSlide) -> None:
        """Have a slide's tables follow its verdicts at the next pause."""
        pause_s = max(_LEAST_PAUSE_S, _PAUSE_PER_SPERM_S * len(slide.engine_rows))
        with self._lock:
            self._changed.add(slide.key)
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(pause_s, self.write_now)
            self._timer.daemon = True
            self._timer.start()

    def write_now(self, everywhere: bool = False) -> None:
        """Update the slides that were judged here or, `everywhere`, all that share their images."""
        with self._writing:
            with self._lock:
                changed, self._changed = self._changed, set()
            try:
                for key in changed:
                    follow(self.store, key)
                if everywhere:
                    apply_verdicts(self.store)
            except (*STORAGE_ERRORS, InputError) as error:
                self._warn(
                    f"The verdicts are kept, but the tables could not be written: {cause(error)}. "
                    "The next run tries again."
                )


def _slide_id(store: Store, slide_key: str) -> str:
    record = read_slide(store, slide_key)
    return record.slide_id if record else ""
