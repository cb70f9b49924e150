import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.conftest import ROOT

SCRIPT = """
import spermflow.cli.main as cli, spermflow.demo as demo
demo._FIELDS = 1
print(cli.__file__)
cli.main()
"""


def test_the_demo_works_from_a_wheel_outside_the_checkout(tmp_path, servers):
    source, site = tmp_path / "source", tmp_path / "site"
    left_out = shutil.ignore_patterns(".*", "spermflow-*", "*.egg-info", "build", "__pycache__")
    shutil.copytree(ROOT, source, ignore=left_out)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert "non-commercial" in next(site.glob("*.dist-info/METADATA")).read_text()
    assert sum(file.stat().st_size for file in site.rglob("weights/*")) < 10e6

    command = ["env", f"PYTHONPATH={site}", sys.executable, "-c", SCRIPT, "demo"]
    demo = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.startswith(str(site))
    drawn, found = map(int, re.search(r"Drew (\d+) sperm, and found (\d+)", demo.stdout).groups())
    assert abs(found - drawn) <= 1
    errors = [float(error) for error in re.findall(r"_um: ([\d.]+)%", demo.stdout)]
    assert len(errors) == 3
    assert max(errors) < 5
    assert "demo/crowded" in Path(re.search(r"Report: (.+)", demo.stdout)[1]).read_text()


def test_the_demo_keeps_out_of_a_real_store(first_run, cli):
    outcome = cli("demo", "--out", first_run / "store")
    assert (outcome.exit_status, "real slides" in outcome.err) == (2, True)
