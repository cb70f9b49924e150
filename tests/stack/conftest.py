"""Real servers on loopback, with secrets made for the occasion. `make test-stack` runs these."""

import os
import uuid
from pathlib import Path
from unittest import mock

import pytest

from infra.s3 import S3
from infra.service import free_ports, make_secrets
from tests.flows.conftest import where  # noqa: F401 (a fixture)


@pytest.fixture(scope="session", autouse=True)
def s3_server(tmp_path_factory):
    """Not yet started. It comes first, so that every worker inherits its address and keys."""
    folder = tmp_path_factory.mktemp("s3")
    server = S3(folder, free_ports(S3.N_PORTS), make_secrets(folder / "secrets"))
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with mock.patch.dict(os.environ, others | server.client_environment, clear=True):
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server):
    """SeaweedFS. A test may `kill()` and `start()` it: the port and the objects stay."""
    s3_server.start()
    return s3_server


@pytest.fixture
def s3_url(s3):
    """An empty place of this test's own."""
    return f"s3://results/{uuid.uuid4().hex}"


@pytest.fixture
def upload(s3):
    def call(folder: Path, url: str):
        for file in folder.rglob("*"):
            if file.is_file():
                s3.objects(url).put(file.relative_to(folder).as_posix(), file.read_bytes())
        return url

    return call
