"""A store of any earlier format opens whole, and one of a later format is left alone."""

import hmac
import json
import locale
import pickle
import shutil

import duckdb
import pytest

from tasks.store.store import FORMAT_VERSION, open_store, raise_format
from tests.conftest import ROOT
from tests.support import rows, snapshot, write_slide


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def frozen(request, tmp_path):
    """`archive`, `labels` and `store`, as `tests/stores/make.py` left them."""
    stores = ROOT / "tests" / "stores"
    shutil.unpack_archive(stores / f"format-{request.param}.zip", tmp_path)
    return tmp_path


def test_a_frozen_store_opens_whole(frozen, store, cli):
    (problem,) = json.loads(cli("status", store, "--json").out)["problems"]
    assert (problem["slide_id"], problem["field_id"]) == ("plain", "broken")
    assert "Unused: 0 files" in cli("prune", store).out
    (source,) = json.loads(cli("health", store, "--json").out)["sources"]
    assert (source["n_slides"], source["n_problems"]) == (2, 1)

    for form in ("parquet", "parsing"):
        assert cli("export", store, "--format", form, "--to", frozen / form).exit_status == 0
    sperm = rows(store, "sperm")
    exported = duckdb.read_parquet(str(frozen / "parquet" / "sperm.parquet")).select(*sperm[0])
    assert exported.fetchall() == [tuple(row.values()) for row in sperm]
    assert len(list(frozen.glob("parsing/*/*.png"))) == len(sperm) == 5
    scores = json.loads(cli("evaluate", store, "--labels", frozen / "labels").out)
    assert scores["miou"] == 100

    assert "have moved or changed" in cli("report", store).err
    assert len(list(store.glob("report/*/index.html"))) == 2


@pytest.mark.parametrize("written_in", ["latin-1", "utf-8"])
def test_a_store_keeps_the_keys_that_its_locale_gave_it(store, monkeypatch, written_in):
    key = hmac.new(b"s", "Müller".encode(written_in), "sha256").hexdigest()[:20]
    (store / "slides").mkdir(parents=True)
    (store / "slides" / f"{key}.json").write_text(json.dumps({"slide_id": "Müller"}))
    (store / "spermflow-store.json").write_text(json.dumps({"format_version": 2, "secret": "s"}))
    with monkeypatch.context() as patched:
        patched.setattr(locale, "getencoding", lambda: "ISO-8859-1")
        assert open_store(store).key("Müller") == key
        raise_format(open_store(store), is_migrating=False)
    on_a_worker = pickle.loads(pickle.dumps(open_store(store)))
    assert on_a_worker.key("Müller") == key != on_a_worker.key("Иванов")


def test_a_run_on_a_frozen_store_keeps_its_labels_and_tombstones(frozen, store, run):
    run(frozen / "archive", "--replace", expect=3)
    assert [(row["slide_id"], row["mask_source"]) for row in rows(store, "fields")] == [
        ("corrected", "labels"),
        ("plain", None),
        ("plain", "engine"),
        ("plain", "engine"),
    ]


@pytest.mark.parametrize(
    "command",
    [
        "run slide --out store --um-per-px 0.1 --replace",
        "demo --out store",
        "status store",
        "report store",
        "export store --format parquet --to out",
        "evaluate store --labels slide",
        "compare store current current",
        "analyses store",
        "prune store --analysis trial --yes",
        "prune store --yes",
        "prune store --slide a --yes",
        "prune store --slide a --lift",
    ],
)
def test_a_newer_store_is_refused_untouched(tmp_path, store, cli, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    write_slide(tmp_path / "slide", 1)
    (store / "artifacts").mkdir(parents=True)
    (store / "artifacts" / "unknown").touch()
    marker = {"format_version": FORMAT_VERSION + 1, "secret": {"of": "another shape"}}
    (store / "spermflow-store.json").write_text(json.dumps(marker))
    before = snapshot(tmp_path), set(tmp_path.rglob("*"))
    outcome = cli(*command.split())
    assert (outcome.exit_status, "Upgrade spermflow" in outcome.err) == (2, True)
    assert (snapshot(tmp_path), set(tmp_path.rglob("*"))) == before
