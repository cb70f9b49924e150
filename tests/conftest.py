import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def data():
    """The real, labelled images. docs/developing.md says how to get them."""
    folder = Path(os.environ.get("SPERMFLOW_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "parsing").is_dir():
        reason = f"no real data in {folder}: set SPERMFLOW_DATA (see docs/developing.md)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder
