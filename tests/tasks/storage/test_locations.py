"""What is refused before any request is made."""

import os
from pathlib import Path

import pytest

from sperm_core.base.errors import InputError
from tasks.storage.locations import S3Path, parse_location, stored_location
from tasks.store.store import find_store


@pytest.mark.parametrize(
    "typed", ["s3://lab/a/b", "S3://lab/a/b/", "s3://lab//a/./b", Path("s3://lab/a/b")]
)
def test_an_s3_url_has_one_form(typed):
    assert str(parse_location(typed)) == "s3://lab/a/b"


def test_any_name_comes_back_from_its_text():
    for place in (S3Path("lab", "a?b=c/#1 50%.png"), S3Path("lab", ""), Path("/data/s3:/a.png")):
        assert stored_location(str(place)) == place


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@lab/store",
        "s3://me:hunter2/+x@lab/store",
        "s3://lab/store?X-Amz-Signature=hunter2",
        "s3://lab?secret=hunter2",
        "https://me:hunter2@127.0.0.1/lab",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(InputError) as caught:
        parse_location(url)
    assert "hunter2" not in str(caught.value)


KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "hunter2"}


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({}, "no credentials"),
        ({"AWS_PROFILE": "lab", "AWS_EC2_METADATA_DISABLED": "true"}, "names a profile"),
        (KEYS | {"AWS_ACCESS_KEY_ID": ""}, "no credentials"),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1:1"}, "no credentials"),
        (KEYS | {"AWS_SECRET_ACCESS_KEY": "hunter2\r"}, "line break"),
        (KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "https://host:port"),
        (KEYS | {"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:1"}, "no password"),
    ],
)
def test_no_client_is_made_from_a_faulty_environment(monkeypatch, tmp_path, environment, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tasks.storage.s3.S3Store", lambda *_, **__: pytest.fail("made a client"))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=words) as caught:
        find_store("s3://lab/store")
    assert "hunter2" not in str(caught.value)
