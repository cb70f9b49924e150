from tasks.runner.progress import RunProgress, Watcher


def test_progress_gives_slides_done_rate_and_time_left(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    progress = RunProgress(4, 400, Watcher())
    monkeypatch.setattr("time.monotonic", lambda: 120)
    assert progress.describe() == "0 of 4 slides"
    progress.slide_ended("a", 100)
    assert progress.describe() == "1 of 4 slides, 50 fields a minute, about 6 min left"
