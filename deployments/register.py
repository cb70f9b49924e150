"""Making the work pool, the deployments and the automations, or bringing them up to date."""

from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from deployments import automations
from deployments.flows import batch, sweep
from deployments.sources_file import Schedule, SourcesFile
from flows.pipeline import HEARTBEAT_S, analyse_slides
from sperm_core.base.errors import InputError

NAME = "spermflow"
"""Of the work pool, and of each flow's deployment."""
_BATCHES_AT_ONCE = 2


def register(client: SyncPrefectClient, file: SourcesFile, silence: timedelta) -> None:
    schedule = DeploymentScheduleCreate(schedule=cron_schedule(file.common.schedule))
    slugs = file.common.notify, file.common.notify_todo
    block_id, todo_block_id = (_block_id(client, slug) if slug else None for slug in slugs)
    with suppress(ObjectAlreadyExists):
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(
            WorkPoolCreate(name=NAME, type="process", base_job_template=template)
        )

    # The server stores parameters before any flow sees them, so it must refuse a typed path itself.
    schema = sweep.parameters.model_dump_for_openapi()
    schema["properties"]["sources"]["anyOf"][0]["items"]["enum"] = list(file.sources)
    deployment_ids = [
        _deploy(client, sweep, schema, at_once=1, schedules=[schedule]),
        _deploy(client, batch, batch.parameters.model_dump_for_openapi(), _BATCHES_AT_ONCE, []),
    ]
    wanted = [automations.crash_when_silent([sweep.name, batch.name, analyse_slides.name], silence)]
    wanted += automations.alerts(deployment_ids, block_id, todo_block_id, file.common.store)
    _keep_only(client, wanted)


def cron_schedule(schedule: Schedule) -> CronSchedule:
    try:
        return CronSchedule(cron=schedule.cron, timezone=schedule.timezone)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        example = "0 2 * * *" if key == "cron" else "Europe/London"
        raise InputError(
            f"schedule.{key} = {getattr(schedule, key)!r} is not valid. An example is {example!r}."
        ) from error


def _deploy(
    client: SyncPrefectClient,
    flow: Flow[..., Any],
    schema: dict[str, Any],
    at_once: int,
    schedules: list[DeploymentScheduleCreate],
) -> UUID:
    return client.create_deployment(
        flow_id=client.create_flow(flow),
        name=NAME,
        version=version("spermflow"),
        description=(flow.description or "").partition("\n")[0],
        # A module's path: workers run the installed package, and fetch no code.
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
        work_pool_name=NAME,
        schedules=schedules,
        concurrency_limit=at_once,
        parameter_openapi_schema=schema | {"additionalProperties": False},
        enforce_parameter_schema=True,
        job_variables={"env": {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_S)}},
    )


def _block_id(client: SyncPrefectClient, slug: str) -> UUID:
    kind, _, name = slug.partition("/")
    with suppress(ObjectNotFound):
        if name:
            block = client.read_block_document_by_name(name, kind, include_secrets=False)
            if block.block_schema and "notify" in block.block_schema.capabilities:
                return block.id
    raise InputError(
        f"{slug!r} is not a notification block of this server. Make one under Blocks in "
        "Prefect's UI, and give it as type/name, such as 'slack-webhook/andrology'."
    )


def _keep_only(client: SyncPrefectClient, wanted: list[AutomationCore]) -> None:
    """Updated in place, an automation goes on watching the runs that it has seen."""
    ours = [
        automation
        for automation in client.read_automations()
        if automation.name.startswith(automations.PREFIX)
    ]
    known = {automation.name: automation.id for automation in ours}
    for automation in wanted:
        if automation.name in known:
            client.update_automation(known.pop(automation.name), automation)
        else:
            client.create_automation(automation)
    for automation_id in known.values():
        client.delete_automation(automation_id)
