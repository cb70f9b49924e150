"""What the Prefect server does by itself: give up on silent runs, and raise alerts."""

import json
import shlex
from datetime import timedelta
from uuid import UUID

from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.settings import get_current_settings

from deployments.alerts import STOPPED, TODO, WARNING

PREFIX = "spermflow: "
_ANY = "prefect.flow-run.*"
_SIGNS_OF_LIFE = ("heartbeat", "Pending", "Submitting", "Running", "Cancelling")


def crash_when_silent(flow_names: list[str], silence: timedelta) -> AutomationCore:
    """Crash a silent run, since a machine that dies tells nobody. That frees its slot too."""
    return AutomationCore(
        name=f"{PREFIX}crash silent runs",
        trigger=EventTrigger(
            match=ResourceSpecification({"prefect.resource.id": _ANY}),
            match_related=ResourceSpecification(
                {"prefect.resource.role": "flow", "prefect.resource.name": flow_names}
            ),
            after={f"prefect.flow-run.{event}" for event in _SIGNS_OF_LIFE},
            # An event has its state's name, and our final states have names of their own.
            expect={_ANY},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=silence,
        ),
        actions=[
            ChangeFlowRunState(
                state=StateType.CRASHED,
                message=f"No sign of life for {silence.total_seconds():g} s.",
            )
        ],
    )


def alerts(
    deployment_ids: list[UUID], block_id: UUID | None, todo_block_id: UUID | None, store: str
) -> list[AutomationCore]:
    ours = {
        "prefect.resource.id": [
            f"prefect.deployment.{deployment_id}" for deployment_id in deployment_ids
        ]
    }
    stopped = ["Failed", "TimedOut", "Refused", "Aborted", STOPPED]
    causes: dict[str, tuple[str, str, list[str], UUID | None]] = {
        "failed": ("critical", "prefect.state-name", stopped, block_id),
        "crashed": ("critical", "prefect.state-type", ["CRASHED"], block_id),
        "late": ("critical", "prefect.state-name", ["Late"], block_id),
        "a source needs attention": ("warning", "prefect.state-name", [WARNING], block_id),
        "files failed": ("todo", "prefect.state-name", [TODO], todo_block_id or block_id),
    }
    # As a literal, so that no sign in the path is taken for a part of the template.
    command = json.dumps(f"spermflow health {shlex.quote(store)}", ensure_ascii=False)
    details = (
        "{{ flow_run.state.message or '' }}\n"
        f"Link: {get_current_settings().ui_url}/runs/flow-run/{{{{ flow_run.id }}}}\n"
        f"All sources: `{{{{ {command} }}}}`"
    )
    return [
        AutomationCore(
            name=f"{PREFIX}alert when {cause}",
            trigger=EventTrigger(
                match=ResourceSpecification({"prefect.resource.id": _ANY, label: values}),
                match_related=ResourceSpecification({**ours}),
                expect={_ANY},
                for_each={"prefect.resource.id"},
                # An update sends no defaults, and the server has none for this.
                posture=Posture.Reactive,
            ),
            actions=[
                SendNotification(
                    block_document_id=block,
                    subject="spermflow {{ flow.name }}: {{ flow_run.state.name }}"
                    + ("" if severity == "critical" else f" ({severity})"),
                    body=f"Severity: {severity}\n{details}",
                )
            ],
        )
        for cause, (severity, label, values, block) in causes.items()
        if block
    ]
