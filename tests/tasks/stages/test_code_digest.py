import itertools

import pytest

from tasks.stages.code_digest import code_digest

FILES = {
    "tasks/stage.py": "def run():\n    from sperm_core import near\n",
    "sperm_core/near/__init__.py": "from sperm_core.far import LIMIT\n",
    "sperm_core/far.py": "LIMIT = 1\nraise OSError(f'Over {LIMIT}')\n",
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
        return code_digest("tasks.stage", root=root)

    return call


def test_code_that_a_stage_reaches_counts_even_through_a_package(digest):
    assert digest(far=FILES["sperm_core/far.py"].replace("1", "2")) != digest()


def test_words_layout_and_other_code_do_not(digest):
    reworded = '"""Why."""\n\nLIMIT = (1)  # so\n"""More."""\nraise OSError("Too many")\n'
    assert digest(far=reworded, unused="x = 2") == digest()
