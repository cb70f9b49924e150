import pytest


@pytest.fixture
def where(servers, monkeypatch):
    from flows.pipeline import _TASKS

    for stage, task in _TASKS.items():
        monkeypatch.setitem(_TASKS, stage, task.with_options(retry_delay_seconds=0.01))
    return ["--scheduler", servers.scheduler.address]
