from pathlib import Path

import pytest

from tasks.storage import disk


@pytest.mark.parametrize(("n_refusals", "content"), [(3, b"new"), (99, b"old")])
def test_replacing_a_file_waits_a_while_for_its_reader(tmp_path, monkeypatch, n_refusals, content):
    """Windows refuses to replace a file that is open."""
    refusals, replace = [PermissionError(13, "Access is denied")] * n_refusals, Path.replace

    def refusing(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    (file := tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(disk, "_WAITS_FOR_READERS_S", [0] * 5)
    if content == b"old":
        with pytest.raises(PermissionError):
            disk.write_file(file, b"new", sync=False)
    else:
        disk.write_file(file, b"new", sync=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
