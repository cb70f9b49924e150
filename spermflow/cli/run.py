import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from spermflow.cli import Device
from spermflow.console.terminal import say


def run(
    input: str,
    /,
    *,
    out: str,
    um_per_px: float | None = None,
    engine: Literal["parts", "speheatal", "attention"] | None = None,
    sheet: str | None = None,
    labels: Path | None = None,
    drop_labels: bool = False,
    config: Path | None = None,
    assignments: Annotated[list[str] | None, Parameter(name="--set")] = None,
    prefix: str = "",
    replace: bool = False,
    analysis: str | None = None,
    sperm: str = "1000",
    direct: bool = False,
    watch: bool = False,
    workers: int | None = None,
    device: Device = "auto",
    scheduler: str | None = None,
    field_timeout: float | None = None,
) -> int:
    """Analyse slides into a store. Only what is new or has changed is computed.

    Example: `spermflow run archive/ --out results --um-per-px 0.053`

    Parameters
    ----------
    input
        An image, a scan, a folder or a sample sheet, local or on `s3://`. Each scan is a slide, and
        so is each folder of images.
    out
        The store: a new folder or `s3://` URL, or one from an earlier run.
    um_per_px
        The size of a pixel in µm. Required, unless the sheet or the images' metadata has it.
    engine
        What finds the sperm. By default the store's, or `parts`.
    sheet
        A sample sheet without `path`, which adds metadata to the slides of INPUT and the store.
    labels
        A folder of LabelMe files or parsing masks, used in place of the engine's masks.
    drop_labels
        Stop using the labels that earlier runs imported for these slides.
    config
        A TOML file of settings.
    assignments
        One setting, as `stage.key=value`. May be repeated, and overrides the file.
    prefix
        Put before each slide_id, to keep sites apart.
    replace
        Allow other settings, a newer spermflow or other images to replace published results.
        Those are kept under `analyses/`.
    analysis
        Publish under this name, beside the current analysis, and leave `tables/` alone.
    sperm
        Of each scan, tiles are sampled until so many sperm are assessed. `all` takes every tile.
    direct
        Work without Prefect or Dask. It starts sooner, and gives the same results.
    watch
        Stay running, and analyse each field as it appears in the folder. It implies `--direct`.
    workers
        Worker processes. By default one per core, as far as memory allows. A small direct run uses
        threads instead.
    device
        Where the network runs.
    scheduler
        The address of a Dask cluster to use in place of a local one.
    field_timeout
        Seconds after which a field of the usual size counts as hung. By default set by the engine.
    """
    from sperm_core.settings import read_given
    from spermflow.console.progress import run_with_bar
    from spermflow.console.summary import print_summary
    from tasks.runner.request import Request
    from tasks.storage.locations import parse_location

    request = Request(
        input=parse_location(input),
        out=parse_location(out),
        um_per_px=um_per_px,
        engine=engine,
        settings=read_given(config, assignments or []),
        sheet=parse_location(sheet) if sheet else None,
        labels=labels,
        drop_labels=drop_labels,
        prefix=prefix,
        replace=replace,
        analysis=analysis,
        sperm=sperm,
        workers=workers,
        device=device,
        scheduler=scheduler,
        field_timeout_s=field_timeout,
    )
    if watch:
        from spermflow.console.watching import watch_and_tell

        return watch_and_tell(request)
    recorder = run_with_bar(request, direct)
    print_summary(recorder.store, recorder.record, recorder.published)
    if recorder.published:
        name = recorder.store.analysis
        chosen = f" --analysis {name}" if name else ""
        say(f"To check the results by eye: spermflow report {shlex.quote(out)}{chosen}")
        if name:
            say(f"To see what changed: spermflow compare {shlex.quote(out)} current {name}")
    return recorder.exit_status
