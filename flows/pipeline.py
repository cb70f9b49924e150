"""The pipeline: a Prefect task for each stage of a slide, each of which hands its batches to Dask.

docs/operations/own-flows.md shows how to use these tasks in a flow of your own.
"""

from contextlib import suppress

from prefect import flow
from prefect.states import Cancelled, State

from flows.operators import showing_progress, state_for, write_summary
from flows.stage_tasks import RunRef, SlideRef, StageError, stage_task
from tasks.errors import ServiceError
from tasks.stages import table
from tasks.storage.locations import cause

HEARTBEAT_S = 30
"""A server may take silence for a crash. Prefect's own default is 180."""

preprocess = stage_task(table.PREPROCESS, "Find each field's bare glass, and judge its quality.")
segment = stage_task(table.SEGMENT, "Run the networks, on a GPU if there is one.")
untangle = stage_task(table.UNTANGLE, "Give each sperm its mask: by learned joins, or by CON2DIS.")
measure = stage_task(table.MEASURE, "Measure each part of each sperm, in µm.")
dedupe = stage_task(table.DEDUPE, "Find the sperm that two fields show.")
grade = stage_task(table.GRADE, "Judge each sperm by the WHO criteria.")
publish = stage_task(table.PUBLISH, "Write the slide's rows into the tables.")


def analyse_slide(slide: SlideRef) -> SlideRef:
    prepared = preprocess(slide)
    maps = segment(prepared)
    sperm = untangle(maps)
    measured = measure(sperm)
    return publish(grade(dedupe(measured)))


@flow(name="analyse-slides", flow_run_name="{run.run_id}", persist_result=False)
def analyse_slides(run: RunRef, slides: list[SlideRef]) -> State:
    """Each task is one stage of one slide. `spermflow status STORE --run NAME` names the slides."""
    runner = run.runner

    def analyse_or_pass(slide: SlideRef) -> None:
        # The run's record has the cause, and the other slides go on.
        with suppress(StageError):
            if not runner.stop.is_set():
                analyse_slide(slide)

    with showing_progress(runner) as was_cancelled:
        try:
            runner.each(analyse_or_pass, slides)
        except Exception as error:
            # Prefect would log it, and its text or its causes may hold a name.
            runner.abort(ServiceError(f"Stopped by {type(error).__name__}: {cause(error)}."))
    write_summary([runner.recorder.record], key="spermflow-run")
    if was_cancelled.is_set():
        return Cancelled()
    return state_for(run.unseen_problems(), [runner.recorder.exit_status])
