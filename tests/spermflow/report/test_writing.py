"""Which of the report's files are written, and when."""

from tests.support import rows, snapshot, write_field


def test_only_changed_pages_are_written_and_never_over_another_image(archive, run, cli, store):
    write_field(archive / "b" / "f1.png", 9)
    outcome = cli("report", store)
    assert (outcome.exit_status, "b: 1 of its images have moved" in outcome.err) == (3, True)
    assert len(list(store.glob("report/*/*.jpg"))) == 2
    before = snapshot(store / "report")
    run(archive, "--replace")
    assert cli("report", store).exit_status == 0
    kept = sorted(file.suffix for file, _ in snapshot(store / "report").items() & before.items())
    # Slide a's page and its sample's, and the image and script of each of its two fields.
    assert kept == [".html", ".html", ".jpg", ".jpg", ".js", ".js", ".json"]


def test_a_slide_whose_table_is_damaged_is_listed_as_a_problem(archive, cli, store):
    (file := next(store.glob("tables/slides/*.parquet"))).write_bytes(b"damaged")
    assert cli("report", store).exit_status == 0, "its result is whole"
    for lost in (*store.glob(f"results/{file.stem}/*.parquet"), *store.glob("report/*/*.json")):
        lost.unlink()
    outcome = cli("report", store)
    assert (outcome.exit_status, "are incomplete" in outcome.err) == (3, True)
    assert "are incomplete" in (store / "report" / "index.html").read_text()


def test_removing_the_last_slide_leaves_an_empty_index(archive, cli, store):
    cli("report", store)
    for slide in "ab":
        assert cli("prune", store, "--slide", slide, "--yes").exit_status == 0
    (index,) = snapshot(store / "report")
    assert "No slide has a result" in index.read_text()


def test_removing_a_slide_writes_no_report_where_there_was_none(archive, cli, store):
    assert cli("prune", store, "--slide", "a", "--yes").exit_status == 0
    assert not (store / "report").exists()


def test_other_analyses_say_what_they_are_and_lose_a_removed_slide_too(archive, run, cli, store):
    replaced = rows(store, "slides")[0]["analysis_id"]
    run(archive, "--set", "grade.tail_min_length_um=10", "--replace")
    run(archive, "--set", "grade.tail_min_length_um=12", "--analysis", "trial")
    titles = {replaced: "Replaced result", "trial": "Its name is trial"}
    for name in titles:
        assert cli("report", store, "--analysis", name).exit_status == 0
    assert cli("prune", store, "--slide", "a", "--yes").exit_status == 0
    for name, title in titles.items():
        report = store / "analyses" / name / "report"
        (sample,) = report.glob("samples/*")
        assert title in sample.read_text()
        assert "morphology: 1 slide<" in (report / "index.html").read_text()
