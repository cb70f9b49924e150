"""What workers do with a scan's tiles. Each tile has artifacts of its own, which they write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from sperm_core.base.errors import InputError
from sperm_core.base.flags import Flag
from sperm_core.formats.damage import faults_as_damage
from sperm_core.grade.eligibility import parts_assessed, reason_not_to_grade
from sperm_core.measure.measurements import Measurements
from sperm_core.scans.scan import Scan
from sperm_core.scans.screening import Skipped, is_mostly_blurred, reason_to_skip
from sperm_core.scans.tiles import Tile
from tasks.inputs.scan_files import scan_at
from tasks.runner.cache import stage_key
from tasks.stages.ingest import tile_digest
from tasks.stages.measure import read_measured
from tasks.stages.table import FIELD_STAGES
from tasks.stages.work import InMemory, Slide
from tasks.storage.files import image_stamp
from tasks.storage.locations import S3Path, stored_location
from tasks.storage.parquet import as_record
from tasks.store.artifacts import Artifact, commit_artifact, find_artifact


@dataclass(frozen=True, repr=False)
class Screening:
    """A worker's call to look at small copies of some tiles."""

    slide: Slide
    tiles: Sequence[Tile]

    def run(self) -> list[Skipped | None]:
        reasons: list[Skipped | None] = [None] * len(self.tiles)
        with _scan_of(self.slide) as scan:
            for place, tile in enumerate(self.tiles):
                # A damaged tile goes on, and fails with its cause when it is analysed.
                with suppress(InputError), faults_as_damage("scan"):
                    reasons[place] = reason_to_skip(scan, tile, self.slide.um_per_px)
        return reasons


@dataclass(repr=False)
class TileResult:
    digest: str
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    """The stages that were not cached."""
    is_out_of_focus: bool = False
    n_assessed: int = 0


@dataclass(frozen=True, repr=False)
class TileWork:
    """A worker's call to take one tile through the stages that fields go through."""

    slide: Slide
    tile: Tile
    digest: str | None
    """Known if the store has this tile, and the scan has not changed since."""
    stages = FIELD_STAGES

    @property
    def n_pixels(self) -> int:
        return self.tile.box.width * self.tile.box.height

    @property
    def um_per_px(self) -> float:
        return self.slide.um_per_px

    def run(self) -> TileResult:
        store, memory = self.slide.job.store, InMemory()
        result = TileResult(self.digest or tile_digest(self._image(memory), self.tile))
        limit = self.slide.job.settings.preprocess.max_blur_um
        if not self.digest and is_mostly_blurred(
            self._image(memory), self.tile, self.um_per_px, limit
        ):
            return replace(result, is_out_of_focus=True)
        image = self.slide.fields[0].of_tile(self.tile, digest=result.digest, index=0)
        alone, key = replace(self.slide, fields=[image]), None
        for stage in FIELD_STAGES:
            key = stage_key(alone, stage, key)
            if not (artifact := find_artifact(store, stage.name, key)):
                self._image(memory)
                work = replace(alone.work(0, result.artifacts), in_memory=memory)
                files = stage.files(alone, {0: stage.run_field(work)})
                artifact = commit_artifact(store, stage.name, key, files, {})
                result.computed.add(stage.name)
                if artifact.sizes != {name: len(data) for name, data in files.items()}:
                    # Another run made it first, and later stages must build on theirs.
                    memory = InMemory(memory.image)
            result.artifacts[stage.name] = artifact
        rows = read_measured(store, result.artifacts)
        result.n_assessed = sum(_is_assessed(as_record(Measurements, row)) for row in rows)
        return result

    def _image(self, memory: InMemory) -> np.ndarray:
        if memory.image is None:
            with _scan_of(self.slide) as scan:
                memory.image = scan.read(self.tile.box)
        return memory.image


def _is_assessed(sperm: Measurements) -> bool:
    """Tell whether it will surely count. Its verdict has no say in when sampling ends."""
    is_graded = Flag.POOR_IMAGE not in sperm.flags and reason_not_to_grade(sperm) is None
    return is_graded and parts_assessed(sperm) >= {"head", "midpiece", "tail"}


@contextmanager
def _scan_of(slide: Slide) -> Iterator[Scan]:
    """Open the scan, and make sure that it is still the one that ingest saw."""
    name = slide.fields[0].file
    file = stored_location(name)
    try:
        with scan_at(file) as scan:
            yield scan
    finally:
        now = file.as_file() if isinstance(file, S3Path) else file
        if now is None or image_stamp(now) != slide.stamps[name]:
            raise OSError("the file changed during the run")
