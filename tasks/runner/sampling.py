"""Sampling a scan: tiles are taken in a fixed order until enough sperm are assessed.

Admission gives a slide whose one field is the whole scan. This gives it its tiles as fields, and
artifacts that list theirs. From dedupe on, it is a slide like any other.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from sperm_core.base.wording import counted
from sperm_core.scans.screening import Skipped
from sperm_core.scans.tiles import Grid, Tile
from tasks.code_digest import code_digest
from tasks.errors import HeldBackError, TransientError
from tasks.runner.cache import stage_key
from tasks.runner.progress import SlideProgress
from tasks.runner.tiles import Screening, TileResult, TileWork
from tasks.stages.mapper import Mapper
from tasks.stages.table import FIELD_STAGES
from tasks.stages.work import Slide
from tasks.storage.digests import digest_of
from tasks.store.artifacts import Artifact, Failure
from tasks.store.scans import ScanRecord
from tasks.store.slides import FieldRecord

_SCREENED_PER_CALL = 8
_MOST_SPERM_PER_TILE = 100
"""So that a dense smear is not judged by two or three places."""
_TILES_IN_VAIN, _MORE_TILES_PER_SPERM = 100, 4
"""Sampling gives up after so many tiles at full size, and so many more for each sperm assessed."""


def as_sampled_before(slide: Slide) -> Slide | None:
    """Give the slide with the tiles that the store has of it, if this run would take no others."""
    stored, wanted = slide.stored, slide.job.sperm
    if not (stored and stored.scan and stored.scan.stamp == _stamp(slide)):
        return None
    is_enough = stored.scan.has_sperm(wanted) and not slide.job.replace
    has_gaps = any(field.failure and field.failure.transient for field in stored.fields)
    if has_gaps or not (is_enough or stored.scan.sperm_wanted == wanted):
        return None
    file = {"file": slide.fields[0].file}
    fields = [field.model_copy(update=file) for field in stored.fields]
    return replace(slide, fields=fields, scan=stored.scan)


def sample_scan(progress: SlideProgress, mapper: Mapper, is_last_try: bool) -> int:
    """Do all the stages of fields for a scan, and give the number of tiles that failed."""
    sample = _Sample(progress.slide, mapper)
    for share in sample.take():
        for stage in FIELD_STAGES:
            progress.on_fields_done(stage, share)
    failures = [field.failure for field in sample.fields if field.failure]
    if not is_last_try and any(failure.transient for failure in failures):
        raise TransientError
    if not sample.results:
        raise _nothing_to_analyse(sample.record, failures)
    notes = progress.slide.notes + sample.notes()
    slide = replace(progress.slide, fields=sample.fields, scan=sample.record, notes=notes)
    progress.slide = slide
    key = None
    for stage in FIELD_STAGES:
        key = stage_key(slide, stage, key)
        parts = [result.artifacts[stage.name] for result in sample.results]
        progress.artifacts[stage.name] = Artifact.of_parts(stage.name, key, parts)
    progress.computed_for_tiles = {name for result in sample.results for name in result.computed}
    return len(failures)


class _Sample:
    """Outcomes are taken in the tiles' order, so the number of workers has no effect on it."""

    def __init__(self, slide: Slide, mapper: Mapper) -> None:
        assert slide.scan is not None
        self.fields: list[FieldRecord] = []
        self.results: list[TileResult] = []
        self._slide, self._mapper = replace(slide, stored=None, renamed_from=None), mapper
        self._grid = Grid(slide.scan.shape, slide.um_per_px)
        self.record = ScanRecord(
            shape=slide.scan.shape,
            stamp=_stamp(slide),
            sperm_wanted=slide.job.sperm,
            n_tiles=len(self._grid),
        )
        self._skipped: dict[int, str] = {}
        self._digests: dict[int, str | None] = {}
        self._n_assessed = self._n_read = self._least_tiles = 0
        self._recall(slide)

    def take(self) -> Iterator[float]:
        """Analyse tiles, and give after each the share of the work that it was."""
        self.record.n_looked_at, done = len(self._grid), 0.0
        for tile, outcome in self._outcomes():
            self._add(tile, outcome)
            if tile.number >= self._least_tiles and self._is_enough():
                self.record.n_looked_at = tile.number
                break
            of_sperm = self._n_assessed / (self.record.sperm_wanted or math.inf)
            before, done = done, max(of_sperm, tile.number / len(self._grid))
            yield done - before
        for number, reason in sorted(self._skipped.items()):
            if number <= self.record.n_looked_at:
                self.record.skipped.setdefault(str(reason), {})[number] = self._grid.tile(
                    number
                ).core

    def notes(self) -> list[str]:
        scan = self.record
        if scan.n_looked_at == scan.n_tiles or self._n_assessed >= (scan.sperm_wanted or 0):
            return []
        return [
            f"Sampling gave up after {counted(self._n_read, 'tile')}, in which only "
            f"{self._n_assessed} sperm could be assessed. To search it all, pass --sperm all."
        ]

    def _recall(self, slide: Slide) -> None:
        """Keep the tiles that are published, since people may have judged their sperm."""
        stored = slide.stored or slide.renamed_from
        if not (stored and stored.scan and slide.fields[0].digest in stored.good_digests):
            return
        if not slide.job.replace:
            self._least_tiles = stored.scan.n_looked_at
            if stored.scan.has_sperm(slide.job.sperm):
                self.record.sperm_wanted = stored.scan.sperm_wanted
        if stored.scan.stamp == self.record.stamp:
            skipped = stored.scan.skipped.items()
            self._skipped = {number: reason for reason, numbers in skipped for number in numbers}
            self._digests = {
                field.tile.number: field.digest for field in stored.fields if field.tile
            }

    def _outcomes(self) -> Iterator[tuple[Tile, TileResult | Failure]]:
        """Work in rounds. One ends when the tiles that are under way will likely be enough."""
        tiles, sent = self._worth_analysing(), deque[Tile]()

        def works(first: Tile) -> Iterator[TileWork]:
            for tile in chain([first], tiles):
                sent.append(tile)
                yield TileWork(self._slide, tile, self._digests.get(tile.number))
                if tile.number >= self._least_tiles and self._may_be_enough(len(sent)):
                    return

        for first in tiles:
            for outcome in self._mapper(TileWork.run, works(first)):
                yield sent.popleft(), outcome

    def _worth_analysing(self) -> Iterator[Tile]:
        n_known = max([0, *self._skipped, *self._digests])
        for number in range(1, n_known + 1):
            # Those out of focus count towards giving up, so they are sent again.
            if self._skipped.get(number) in (None, Skipped.OUT_OF_FOCUS):
                yield self._grid.tile(number)
        numbers = range(n_known + 1, len(self._grid) + 1)
        batches = [
            numbers[i : i + _SCREENED_PER_CALL] for i in range(0, len(numbers), _SCREENED_PER_CALL)
        ]
        calls = (Screening(self._slide, [*map(self._grid.tile, batch)]) for batch in batches)
        for batch, reasons in zip(batches, self._mapper(Screening.run, calls), strict=True):
            if isinstance(reasons, Failure):
                raise TransientError(reasons.message)
            for number, reason in zip(batch, reasons, strict=True):
                if reason:
                    self._skipped[number] = reason
                else:
                    yield self._grid.tile(number)

    def _add(self, tile: Tile, outcome: TileResult | Failure) -> None:
        whole = self._slide.fields[0]
        self._n_read += 1
        if isinstance(outcome, Failure):
            self.fields.append(whole.of_tile(tile, failure=outcome))
        elif outcome.is_out_of_focus:
            self._skipped[tile.number] = Skipped.OUT_OF_FOCUS
        else:
            index, is_corrected = len(self.results), outcome.digest in self._slide.corrections
            self.fields.append(
                whole.of_tile(tile, digest=outcome.digest, index=index, corrected=is_corrected)
            )
            self.results.append(outcome)
            self._n_assessed += outcome.n_assessed

    @property
    def _n_counted(self) -> int:
        return min(self._n_assessed, _MOST_SPERM_PER_TILE * len(self.results))

    def _is_enough(self) -> bool:
        if (wanted := self.record.sperm_wanted) is None:
            return False
        is_in_vain = self._n_read >= _TILES_IN_VAIN + _MORE_TILES_PER_SPERM * self._n_assessed
        return self._n_counted >= wanted or is_in_vain

    def _may_be_enough(self, n_under_way: int) -> bool:
        per_tile = self._n_counted / self._n_read if self._n_read else _MOST_SPERM_PER_TILE
        return self._n_counted + n_under_way * per_tile >= (self.record.sperm_wanted or math.inf)


def _stamp(slide: Slide) -> str:
    rules = code_digest(__name__, "tasks.runner.tiles"), slide.job.settings.preprocess.max_blur_um
    return digest_of(slide.stamps[slide.fields[0].file], slide.um_per_px, rules)


def _nothing_to_analyse(scan: ScanRecord, failures: list[Failure]) -> HeldBackError:
    if failures:
        return HeldBackError(
            f"No tile of the scan could be analysed. {failures[0].message}", failures[0].transient
        )
    bare, thick, blurred = (len(scan.skipped.get(reason, ())) for reason in Skipped)
    return HeldBackError(
        f"No part of the scan can be analysed: of {counted(scan.n_looked_at, 'tile')} looked at, "
        f"{bare} are bare glass, {thick} too thick and {blurred} out of focus. Check the smear and "
        "the focus, and scan it again."
    )
