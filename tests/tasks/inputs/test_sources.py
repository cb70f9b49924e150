import pytest

from tasks.inputs.sources import find_slides
from tests.support import write_field


@pytest.fixture
def root(tmp_path):
    return tmp_path / "archive"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, **options):
    slides = find_slides(root, **options).slides
    return {slide.slide_id: [field.field_id for field in slide.fields] for slide in slides}


def test_each_folder_with_images_is_a_slide(root):
    touch(root, "top.JPG", "2024/p1/b.tif", "2024/p1/a.1.png", "2024/notes.txt")
    assert found(root) == {"archive": ["top"], "2024/p1": ["a.1", "b"]}
    assert list(found(root, prefix="site/")) == ["site/archive", "site/2024/p1"]


def test_the_current_folder_has_its_real_name(root, monkeypatch):
    touch(root, "a.png")
    monkeypatch.chdir(root)
    assert list(found(root.relative_to(root))) == ["archive"]


def test_clutter_and_our_own_output_are_passed_over(root):
    touch(root, "p/a.png", "p/._a.png", "p/Thumbs.db", ".trash/a.png")
    touch(root, "p/@eaDir/a.png/SYNOPHOTO_THUMB_XL.jpg", "#recycle/p/b.png", "__MACOSX/p/a.png")
    touch(root, "$RECYCLE.BIN/S-1-5/$R1.jpg", "@Recycle/a.png", "p/Thumbs/a.png", "p/README")
    touch(root, "fixes/p/.spermflow-copies", "fixes/p/a.json", "fixes/p/a.png")
    touch(root, "store/spermflow-store.json", "store/report/a.png")
    touch(root, "masks/p/spermflow-export.json", "masks/p/a-1.png", "own/p/a-1.png")
    assert found(root, labels=root / "own") == {"p": ["a"]}


def test_a_slide_with_labels_beside_its_images_is_still_a_slide(root):
    touch(root, "p1/f-1.png", "p1/f-1.json", "p2/f-1.png")
    assert list(found(root, labels=root / "p1")) == ["p1", "p2"]


def test_links_are_followed_but_no_folder_counts_twice(root, tmp_path):
    touch(tmp_path, "archive/p/a.png", "elsewhere/b.png")
    (root / "latest").symlink_to(root / "p")
    (root / "p" / "loop").symlink_to(root)
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    assert found(root) == {"p": ["a"], "linked": ["b"]}


def test_formats_that_are_not_read_are_fields_that_will_fail(root):
    touch(root, "p/a.jfif", "p/a.dng", "p/b.HEIF", "q/scan.lif", "r/s.ome.zarr/0/0", "s/all.zip")
    write_field(root / "p" / "c.png", 0).rename(root / "p" / "c.001")
    assert found(root) == {"p": ["a", "b.HEIF", "c.001"], "q": ["scan.lif"], "r": ["s.ome.zarr"]}
    sources = find_slides(root)
    assert "a.dng" in sources.slides[0].notes[0]
    assert "all.zip" in sources.notes[0]


def test_a_subfolder_named_like_its_parent_is_not_mixed_with_it(root):
    touch(root, "a.png", "archive/b.png")
    outer, inner = find_slides(root).slides
    assert outer.error is None
    assert "one slide_id" in inner.error
