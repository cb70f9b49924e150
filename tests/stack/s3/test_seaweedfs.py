"""The stack's S3 server keeps what it was given, and gives it only to those with a key."""

import httpx
import pytest
from obstore.exceptions import AlreadyExistsError


def test_objects_outlast_a_crash_and_are_created_only_once(s3, s3_url):
    s3.objects(s3_url).put("a", b"first", mode="create")
    s3.kill()
    s3.start()
    with pytest.raises(AlreadyExistsError):
        s3.objects(s3_url).put("a", b"second", mode="create")
    assert s3.objects(s3_url).get("a").bytes() == b"first"


def test_no_port_gives_an_object_or_its_name_without_a_key(s3, s3_url):
    s3.objects(s3_url).put("Jane Roe", b"pixels")
    folder, port = s3_url.removeprefix("s3://"), httpx.URL(s3.endpoint).port
    filer = f"http://127.0.0.1:{port + 5}/buckets"
    for root in (s3.endpoint, filer):
        for path in (f"{folder}/Jane Roe", f"{folder}/", "results"):
            assert httpx.get(f"{root}/{path}").status_code in (401, 403, 404), (root, path)
