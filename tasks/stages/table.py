"""The stages, in their order. To add one, write its module and give it an entry here."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic

from sperm_core.engines.spec import Engine
from tasks.stages import dedupe, grade, measure, preprocess, publish, segment, untangle
from tasks.stages.work import FieldWork, Result, Slide
from tasks.store.artifacts import Artifacts, Failure, Files


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage:
    name: str
    """Also the name of its Prefect tasks, its artifacts and its section of the settings."""
    share_of_time: float = 0
    """Roughly, for the progress bar."""
    runs_network: bool = False
    """It goes to the workers that hold the engine's network: those with a GPU, if any."""

    def __reduce__(self) -> tuple[Any, ...]:
        return stage_named, (self.name,)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CachedStage(Stage):
    """It makes an artifact. The key is a digest of the stage before, and of what it declares."""

    also_runs: tuple[str, ...] = ()
    """Modules of `tasks` that bear on its result, besides its own and earlier stages'."""
    runs_engine: bool = False
    """Whether it calls the engine's module of its name."""
    from_slide: Callable[[Slide], object] = lambda _: None
    """What it takes from the slide, besides the images and their pixel size."""

    def modules(self, engine: Engine) -> list[str]:
        """List its code. The science that these modules import counts too."""
        of_engine = [f"{engine.package}.{self.name}"] if self.runs_engine else []
        return [f"tasks.stages.{self.name}", *self.also_runs, *of_engine]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FieldStage(CachedStage, Generic[Result]):
    """Workers do its fields one by one."""

    run_field: Callable[[FieldWork], Result]
    files: Callable[[Slide, dict[int, Result]], Files]
    """Puts the results together, by the index of their image."""
    run_together: Callable[[Sequence[FieldWork]], list[Future[Result]]] | None = None
    """Takes the place of `run_field` on a GPU."""
    refused: Callable[[Slide], dict[int, Failure]] = lambda _: {}
    """The images that fail here without being worked on."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SlideStage(CachedStage):
    """One worker does the whole slide."""

    run: Callable[[Slide, Artifacts], Files]


INGEST = Stage(name="ingest", share_of_time=0.02)
CACHED_STAGES: tuple[FieldStage[Any] | SlideStage, ...] = (
    FieldStage(
        name=preprocess.NAME,
        run_field=preprocess.run_field,
        files=preprocess.files,
        also_runs=("tasks.storage.stack", "tasks.store.stacks"),
        share_of_time=0.05,
    ),
    FieldStage(
        name=segment.NAME,
        run_field=segment.run_field,
        run_together=segment.run_together,
        files=segment.files,
        from_slide=segment.from_slide,
        runs_engine=True,
        runs_network=True,
        share_of_time=0.48,
    ),
    FieldStage(
        name=untangle.NAME,
        run_field=untangle.run_field,
        files=untangle.files,
        from_slide=untangle.from_slide,
        refused=untangle.rejected_labels,
        also_runs=("tasks.store.people.corrections",),
        runs_engine=True,
        share_of_time=0.3,
    ),
    FieldStage(
        name=measure.NAME,
        run_field=measure.run_field,
        files=measure.files,
        also_runs=("tasks.storage.parquet",),
        share_of_time=0.15,
    ),
    SlideStage(name=dedupe.NAME, run=dedupe.run),
    SlideStage(name=grade.NAME, run=grade.run, from_slide=grade.from_slide),
)
FIELD_STAGES = tuple(stage for stage in CACHED_STAGES if isinstance(stage, FieldStage))
PUBLISH = Stage(name=publish.NAME)
STAGES: tuple[Stage, ...] = (INGEST, *CACHED_STAGES, PUBLISH)


def stage_named(name: str) -> Stage:
    return next(stage for stage in STAGES if stage.name == name)
