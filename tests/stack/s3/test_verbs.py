"""Every verb, with the input and the store on S3."""

import json

import pyarrow.dataset
import pyarrow.fs
import pytest

from tests.support import all_rows, write_field


def download(s3, url, folder):
    objects = s3.objects(url)
    for one in objects.list().collect():
        (folder / one["path"]).parent.mkdir(parents=True, exist_ok=True)
        (folder / one["path"]).write_bytes(objects.get(one["path"]).bytes())
    return folder


@pytest.fixture
def store(s3_url):
    return f"{s3_url}/store"


def test_from_s3_to_s3(first_run, s3, s3_url, upload, run, cli, store, computed, tmp_path):
    archive = upload(first_run / "archive", f"{s3_url}/archive")
    run(archive, out=store)
    copy = download(s3, store, tmp_path / "copy")
    assert all_rows(copy) == all_rows(first_run / "store")
    for file in filter(lambda file: file.is_file(), copy.rglob("*")):
        assert s3.secret_key.encode() not in file.read_bytes()
        assert s3.access_key.encode() not in file.read_bytes()

    files = pyarrow.fs.S3FileSystem(
        access_key=s3.access_key,
        secret_key=s3.secret_key,
        endpoint_override=s3.endpoint,
        region="us-east-1",
    )
    slides = pyarrow.dataset.dataset(f"{store[5:]}/tables/slides", filesystem=files).to_table()
    assert sorted(slides["slide_id"].to_pylist()) == ["a", "b"]

    # The same content has the same ETag, so it is not read again.
    upload(first_run / "archive", archive)
    assert "Nothing to compute" in run(archive, out=store).out

    assert cli("report", store).exit_status == 0
    index = s3.objects(store).get("report/index.html")
    assert index.attributes["Content-Type"] == "text/html"
    for form in ("parquet", "parsing", "labelme"):
        assert cli("export", store, "--format", form, "--to", tmp_path / form).exit_status == 0
    picture = json.loads((tmp_path / "labelme/a/f1.json").read_text())["imagePath"]
    assert (tmp_path / "labelme" / "a" / picture).stat().st_size
    scores = json.loads(cli("evaluate", store, "--labels", tmp_path / "parsing").out)
    assert scores["ap_50"] == 100

    upload(write_field(tmp_path / "more/b/f2.png", 4).parent.parent, archive)
    run(archive, out=store)
    assert set(computed().values()) == {1}
    before = len(s3.objects(store).list("artifacts").collect())
    assert cli("prune", store, "--yes").exit_status == 0
    assert len(s3.objects(store).list("artifacts").collect()) < before
    assert "Nothing to compute" in run(archive, out=store).out
