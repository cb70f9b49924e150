"""Drawing sperm for a blind reading: at random, and the same ones for every reader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

from sperm_core.base.errors import InputError
from tasks.review.open_slide import OpenSlide
from tasks.store.people.verdicts import Verdict, in_force, read_verdicts
from tasks.store.slides import all_slides
from tasks.store.store import Store

_PER_SLIDE = 10
"""So many are drawn from a slide before the next has its turn."""


@dataclass(frozen=True)
class Drawn:
    slide_key: str
    version: str
    place: int


def blind_sample(
    store: Store,
    slide_keys: list[str],
    open_slide: Callable[[str], OpenSlide],
    reader: str,
    n_sperm: int,
) -> list[Drawn]:
    """Draw from the assessed sperm that this reader has not read, whatever their grade."""
    readings = in_force(read_verdicts(store, "blind"))
    by_others = {each.image for each in readings if each.reader.casefold() != reader.casefold()}
    slides = all_slides(store) if by_others else ()
    given_on = {store.key(slide.slide_id) for slide in slides if slide.digests & by_others}
    # A key is a keyed digest of the slide's name, so their order is a random one.
    ordered = sorted(slide_keys)
    lots: dict[str, _Lots] = {}
    met: set[tuple[object, ...]] = set()

    def lots_of(slide_key: str) -> _Lots:
        if slide_key not in lots:
            lots[slide_key] = _draw_lots(open_slide, slide_key, readings, reader, met)
        return lots[slide_key]

    def in_turn() -> Iterator[Drawn]:
        # What others have read comes first, so that readers can be compared.
        for slide_key in filter(given_on.__contains__, ordered):
            yield from lots_of(slide_key).read_by_others
        for first in count(0, _PER_SLIDE):
            for slide_key in ordered:
                # Those that were read keep their turn, or the first slides would be drawn again.
                yield from filter(None, lots_of(slide_key).by_lot[first : first + _PER_SLIDE])
            if all(len(drawn.by_lot) <= first + _PER_SLIDE for drawn in lots.values()):
                return

    return sorted(islice(in_turn(), n_sperm), key=lambda drawn: drawn.slide_key)


@dataclass(frozen=True)
class _Lots:
    read_by_others: list[Drawn]
    by_lot: list[Drawn | None]
    """None stands for a sperm that someone has read."""


def _draw_lots(
    open_slide: Callable[[str], OpenSlide],
    slide_key: str,
    readings: list[Verdict],
    reader: str,
    met: set[tuple[object, ...]],
) -> _Lots:
    try:
        slide = open_slide(slide_key)
    except InputError:
        # A run is writing it just now.
        return _Lots([], [])
    images = slide.record.digests
    of_slide = [reading for reading in readings if reading.image in images]
    by_anyone = slide.heads.match(of_slide)[0]
    own = (reading for reading in of_slide if reading.reader.casefold() == reader.casefold())
    by_her = slide.heads.match(own)[0]
    # Two slides may have the same image.
    positions = {tuple(slide.heads.position(place).values()): place for place in slide.order}
    by_lot = sorted(positions.keys() - met, key=lambda position: slide.store.key(repr(position)))
    met.update(positions)
    drawn = [Drawn(slide_key, slide.version, positions[position]) for position in by_lot]
    return _Lots(
        [sperm for sperm in drawn if sperm.place in by_anyone and sperm.place not in by_her],
        [None if sperm.place in by_anyone else sperm for sperm in drawn],
    )
