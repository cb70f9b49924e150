import itertools

import pytest

from tasks.code_digest import code_digest

FILES = {
    "tasks/stage.py": "def run():\n    from sperm_core import near\n",
    "sperm_core/near.py": "from sperm_core.far import LIMIT\n",
    "sperm_core/far.py": "LIMIT = 1\n",
    "sperm_core/unused.py": "LIMIT = 1\n",
}


@pytest.fixture
def digest(tmp_path):
    roots = (tmp_path / str(number) for number in itertools.count())

    def call(**changes):
        root = next(roots)
        for name, text in FILES.items():
            file = root / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(changes.get(file.stem, text))
        return code_digest("tasks.stage", root)

    return call


def test_code_that_a_stage_reaches_counts(digest):
    assert digest(far="LIMIT = 2\n") != digest()


def test_words_layout_and_other_code_do_not(digest):
    assert digest(far='"""Why."""\n\nLIMIT = (1)  # so\n"""More."""\n', unused="x = 2") == digest()
