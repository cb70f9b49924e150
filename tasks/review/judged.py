"""A store's verdicts or blind readings, each with the sperm that it is about."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from sperm_core.metrics.agreement import Agreement, agreement
from tasks.results.published import published_heads
from tasks.storage.parquet import Row
from tasks.store.people.verdicts import ENGINE, Kind, Verdict, in_force, read_verdicts
from tasks.store.slides import SlideRecord, all_slides
from tasks.store.store import Store
from tasks.verdicts.overrule import overruled

FLATTERED = (
    "These grades are calibrated. On the readings that it was fitted to, the engine agrees a bit "
    "better than it will on new sperm. `spermflow calibrate` gives the fair figure."
)


@dataclass(frozen=True)
class JudgedSperm:
    row: Row
    """Of `sperm`, as the engine alone has it."""
    slide_key: str
    version: str
    stain: str
    place: int
    verdicts: dict[str, Verdict]
    """The last of each reader."""

    def calls(self) -> dict[str, bool]:
        """Give whether it is normal to the engine and to each reader who took it for a sperm."""
        by_engine = {} if self.row["is_normal"] is None else {ENGINE: self.row["is_normal"]}
        return by_engine | {
            reader: verdict.verdict == "normal"
            for reader, verdict in self.verdicts.items()
            if verdict.verdict != "not_sperm"
        }


@dataclass(frozen=True)
class Unmatched:
    verdict: Verdict
    slide_id: str | None
    field_id: str | None
    """Both are None if no slide has its image any more."""


@dataclass
class Judged:
    sperm: list[JudgedSperm] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)

    @property
    def is_calibrated(self) -> bool:
        return any(sperm.row["calibration_id"] for sperm in self.sperm)

    def pairs(self) -> Iterator[tuple[str, str, Agreement]]:
        """Compare the engine and the readers two by two, on the sperm that both have judged."""
        calls = [sperm.calls() for sperm in self.sperm]
        readers = sorted({reader for call in calls for reader in call} - {ENGINE}, key=str.casefold)
        for a, b in combinations([ENGINE, *readers], 2):
            if both := [call for call in calls if a in call and b in call]:
                yield a, b, agreement([call[a] for call in both], [call[b] for call in both])


def read_judged(store: Store, kind: Kind) -> Judged:
    """Match all verdicts of a kind. An image that two slides have counts in the first."""
    spelling: dict[str, str] = {}
    by_image = defaultdict(list)
    for verdict in in_force(read_verdicts(store, kind)):
        reader = spelling.setdefault(verdict.reader.casefold(), verdict.reader)
        by_image[verdict.image].append(verdict.model_copy(update={"reader": reader}))
    slides = all_slides(store) if by_image else ()
    judged = Judged()
    wanted = (slide for slide in slides if not slide.digests.isdisjoint(by_image))
    for record in sorted(wanted, key=lambda slide: slide.slide_id):
        verdicts = [verdict for image in record.digests for verdict in by_image.pop(image, [])]
        if verdicts:
            _match(store, record, sorted(verdicts, key=lambda verdict: verdict.at), judged)
    for verdicts in by_image.values():
        last = {(verdict.x_px, verdict.y_px, verdict.reader): verdict for verdict in verdicts}
        judged.unmatched += [Unmatched(verdict, None, None) for verdict in last.values()]
    return judged


def _match(store: Store, record: SlideRecord, verdicts: list[Verdict], judged: Judged) -> None:
    heads = published_heads(store, record)
    field_of = {field.identity: field.image_id for field in record.fields}
    by_place: dict[int, dict[str, Verdict]] = defaultdict(dict)
    for reader in dict.fromkeys(verdict.reader for verdict in verdicts):
        matched, lost = heads.match(verdict for verdict in verdicts if verdict.reader == reader)
        for place, verdict in matched.items():
            by_place[place][reader] = verdict
        judged.unmatched += [
            Unmatched(verdict, record.slide_id, field_of.get(verdict.image)) for verdict in lost
        ]
    result = store.key(record.slide_id), record.engine_result_id, record.thresholds["stain"]
    judged.sperm += [
        JudgedSperm(overruled(heads.rows[place], None), *result, place, by_place[place])
        for place in sorted(by_place)
    ]
