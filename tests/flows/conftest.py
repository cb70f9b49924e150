import pytest

from tests.support import STAGES


@pytest.fixture
def where(servers, monkeypatch):
    from flows import pipeline

    for stage in STAGES[1:]:
        monkeypatch.setattr(getattr(pipeline, stage), "retry_delay_seconds", 0.01)
    monkeypatch.setattr("tasks.runner.slides.RETRY_DELAYS_S", [0, 0])
    return ["--scheduler", servers.scheduler.address]
