from tasks.storage.locations import S3Path
from tests.scan_files import SPERM, use_small_tiles, write_scan
from tests.support import last_run, rows


def test_a_tiff_scan_is_read_by_range(upload, s3_url, cli, store, tmp_path, monkeypatch):
    use_small_tiles(monkeypatch)
    write_scan(tmp_path / "scans" / "p1.tif")
    (tmp_path / "scans" / "p2.ndpi").write_bytes(b"x")
    scans = upload(tmp_path / "scans", f"{s3_url}/scans")
    monkeypatch.setattr(S3Path, "download", None)
    assert cli("run", scans, "--out", store, "--direct").exit_status == 3
    assert len(rows(store, "sperm")) == len(SPERM)
    assert "not read from S3" in last_run(store).problems[0].message
    assert cli("report", store).exit_status == 0
    monkeypatch.setattr("sperm_core.scans.tiff.TiffScan.read", None)
    cli("run", scans, "--out", store, "--direct")
    assert [problem.slide_id for problem in last_run(store).problems] == ["p2"]
