"""What the Prefect server does by itself: give up on silent runs, and raise alerts."""

from datetime import timedelta
from uuid import UUID

from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification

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


def alerts(deployment_ids: list[UUID], block_id: UUID) -> list[AutomationCore]:
    ours = {
        "prefect.resource.id": [
            f"prefect.deployment.{deployment_id}" for deployment_id in deployment_ids
        ]
    }
    causes: dict[str, dict[str, str | list[str]]] = {
        "failed": {"prefect.state-type": ["FAILED", "CRASHED"]},
        "late": {"prefect.state-name": "Late"},
    }
    return [
        AutomationCore(
            name=f"{PREFIX}alert when {cause}",
            trigger=EventTrigger(
                match=ResourceSpecification({"prefect.resource.id": _ANY, **labels}),
                match_related=ResourceSpecification({**ours}),
                expect={_ANY},
                for_each={"prefect.resource.id"},
                # An update sends no defaults, and the server has none for this.
                posture=Posture.Reactive,
            ),
            actions=[
                SendNotification(
                    block_document_id=block_id,
                    subject="spermflow {{ flow.name }}: {{ flow_run.state.name }}",
                    body="Flow run {{ flow_run.name }}. {{ flow_run.state.message or '' }}",
                )
            ],
        )
        for cause, labels in causes.items()
    ]
