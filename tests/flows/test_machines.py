"""A local run does not depend on settings that were made for other programs."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import certifi
import pytest

from tests.support import UM_PER_PX, rows, write_slide

NAME = "Wałęsa κ"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run_in(folder, variables, *options):
    write_slide(folder / "in" / NAME, 1)
    command = [Path(sys.executable).with_name("spermflow"), "run", "in", "--out", "store"]
    command += ["--um-per-px", str(UM_PER_PX), "--workers", "1", *options]
    others = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("PREFECT_") or name.lower().endswith("_proxy"))
    }
    done = subprocess.run(command, cwd=folder, env=others | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    assert [(row["slide_id"], row["n_sperm"]) for row in rows(folder / "store", "slides")] == [
        (NAME, 2)
    ]
    return done.stdout


@pytest.fixture
def proxy():
    """A proxy's address. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_run_on_a_machine_where_all_is_wrong_at_once(tmp_path, home, proxy):
    (scratch := tmp_path / ("j" * 100)).mkdir()
    (tmp_path / ".env").write_text("A=é", "utf-16")
    (tmp_path / "prefect.toml").write_text("[unclosed")
    (home / "has-started").write_text("30.1.0")
    with closing(sqlite3.connect(home / "prefect.db")) as database, database:
        database.execute("update alembic_version set version_num = 'of_the_future'")
    variables = ASCII_LOCALE | {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "ALL_PROXY": f"socks5://{proxy}",
        "SSL_CERT_FILE": str(tmp_path / "gone.pem"),
        "SSLKEYLOGFILE": str(tmp_path / "gone" / "keys"),
        "TMPDIR": str(scratch),
    }
    assert NAME.encode() in run_in(tmp_path, variables)


def test_a_console_that_lacks_a_letter_shows_its_code(tmp_path):
    assert b"Wa\\u0142" in run_in(tmp_path, {"PYTHONIOENCODING": "cp1252"}, "--direct")


@pytest.mark.parametrize(
    ("variables", "for_s3"),
    [
        ({"HTTPS_PROXY": "http://{}", "no_proxy": "s3.lab"}, "s3.lab,127.0.0.1"),
        ({"http_proxy": "http://{}", "NO_PROXY": "::1/128"}, "::1/128,127.0.0.1"),
        ({"https_proxy": "http://{}", "no_proxy": "[::1]"}, "[::1],127.0.0.1"),
        ({"all_proxy": "socks://{}", "NO_PROXY": "s3.lab"}, "s3.lab,127.0.0.1"),
    ],
)
def test_prefect_is_reached_directly_and_s3_keeps_its_proxy(servers, proxy, variables, for_s3):
    from flows.servers.prefect_server import _answers, _bypass_proxies

    others = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    given = {name: value.format(proxy) for name, value in variables.items()}
    with mock.patch.dict(os.environ, others | given, clear=True):
        _bypass_proxies()
        assert _answers(os.environ["PREFECT_API_URL"])
        assert os.environ["NO_PROXY"] == for_s3


def test_python_runs_in_a_locale_that_is_not_utf8(tmp_path):
    write_slide(tmp_path / "in" / NAME, 1)
    call = f"import spermflow; spermflow.run('in', out='s', um_per_px={UM_PER_PX}, direct=True)"
    command = [sys.executable, "-c", call]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ASCII_LOCALE, check=True)
    assert [row["slide_id"] for row in rows(tmp_path / "s", "slides")] == [NAME]


def test_relative_paths_count_from_the_working_folder_throughout_a_run(tmp_path, monkeypatch):
    """Dask opens the files of a tls:// scheduler only once Prefect's server has been started."""
    write_slide(tmp_path / "in" / "p1", 1)
    shutil.copyfile(certifi.where(), tmp_path / "ca.pem")
    program = f"""
import os, sys
from pathlib import Path
import flows.run
from spermflow.cli.main import execute

def connect(address):
    sys.exit(0 if Path("ca.pem").exists() and Path(os.environ["SSL_CERT_FILE"]).exists() else 9)

flows.run.connect = connect
execute("run in --out s --um-per-px {UM_PER_PX} --scheduler tls://127.0.0.1:1".split())
sys.exit(8)
"""
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    variables = {"SSL_CERT_FILE": "ca.pem", "XDG_CACHE_HOME": "cache"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | variables, check=True
    )
