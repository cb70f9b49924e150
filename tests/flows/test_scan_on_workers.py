from tests.scan_files import SPERM, use_small_tiles, write_scan
from tests.support import all_rows


def test_workers_sample_the_same_tiles_as_a_direct_run(run, cli, store, tmp_path, monkeypatch):
    use_small_tiles(monkeypatch)
    scan, direct = write_scan(tmp_path / "p1.tif"), tmp_path / "direct"
    run(scan, "--sperm", 3, um_per_px=None)
    assert cli("run", scan, "--out", direct, "--sperm", 3, "--direct").exit_status == 0
    assert all_rows(store) == all_rows(direct)
    assert 3 <= len(all_rows(store)["sperm"]) < len(SPERM)
