"""Each form in which a lab may have saved a field gives the same picture."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

import sperm_core
from sperm_core.base.errors import InputError
from sperm_core.formats.images import decode_image, inspect_image
from tests.support import UM_PER_PX, small_smear

RGB = small_smear(0).image
PICTURE = Image.fromarray(RGB)
GREY = np.asarray(PICTURE.convert("L"))
PLANAR = np.moveaxis(RGB, 2, 0)


def saved(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def deep(pixels, bits):
    return pixels.astype(np.uint16) << (bits - 8)


def turned(form, orientation):
    undo = Image.Transpose
    how = {2: undo.FLIP_LEFT_RIGHT, 3: undo.ROTATE_180, 4: undo.FLIP_TOP_BOTTOM, 5: undo.TRANSPOSE}
    how |= {6: undo.ROTATE_90, 7: undo.TRANSVERSE, 8: undo.ROTATE_270}
    exif = Image.Exif()
    exif[274] = orientation
    return saved(PICTURE.transpose(how[orientation]), form, exif=exif)


LOSSLESS = {
    "png": lambda: saved(PICTURE, "PNG"),
    "rgba png": lambda: saved(PICTURE.convert("RGBA"), "PNG"),
    "bmp": lambda: saved(PICTURE, "BMP"),
    "rgba tiff": lambda: saved(PICTURE.convert("RGBA"), "TIFF"),
    "cmyk tiff": lambda: saved(PICTURE.convert("CMYK"), "TIFF"),
    "lzw": lambda: tiff(RGB, compression="lzw"),
    "deflate": lambda: tiff(RGB, compression="deflate", predictor=True),
    "tiled": lambda: tiff(RGB, tile=(64, 64)),
    "planar": lambda: tiff(PLANAR, photometric="rgb", planarconfig="separate"),
    "bigtiff": lambda: tiff(RGB, bigtiff=True, byteorder=">"),
    "ome": lambda: tiff(RGB, ome=True),
    "ome channels": lambda: tiff(
        PLANAR, ome=True, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "imagej": lambda: tiff(RGB, imagej=True),
    "imagej composite": lambda: tiff(PLANAR, imagej=True, metadata={"axes": "CYX"}),
    "turned png": lambda: turned("PNG", 6),
    **{f"turned tiff {n}": lambda n=n: turned("TIFF", n) for n in range(2, 9)},
}
NEARLY = {
    "jpeg": lambda: saved(PICTURE, "JPEG", quality=95),
    "cmyk jpeg": lambda: saved(PICTURE.convert("CMYK"), "JPEG", quality=95),
    "jpeg tiff": lambda: tiff(RGB, compression="jpeg", compressionargs={"level": 95}),
    "16-bit tiff": lambda: tiff(deep(RGB, 16)),
    "12-bit tiff": lambda: tiff(deep(RGB, 12)),
    "12-bit png": lambda: imagecodecs.png_encode(deep(RGB, 12)),
    "12-bit grey png": lambda: imagecodecs.png_encode(deep(GREY, 12)),
    "float tiff": lambda: tiff(RGB / np.float32(255), photometric="rgb"),
    "grey tiff": lambda: tiff(GREY),
    "white-is-zero tiff": lambda: tiff(255 - GREY, photometric="miniswhite"),
    "palette png": lambda: saved(PICTURE.quantize(256), "PNG"),
    "palette tiff": lambda: saved(PICTURE.quantize(256), "TIFF"),
}


@pytest.mark.parametrize("form", LOSSLESS)
def test_a_lossless_form_gives_the_same_pixels(form, tmp_path):
    (tmp_path / "misnamed.BMP").write_bytes(LOSSLESS[form]())
    assert np.array_equal(decode_image(tmp_path / "misnamed.BMP"), RGB)
    assert inspect_image(tmp_path / "misnamed.BMP").planes == (None,)


@pytest.mark.parametrize("form", NEARLY)
def test_a_lossy_form_gives_nearly_the_same_sperm(form):
    found = sperm_core.analyse(decode_image(NEARLY[form]()), UM_PER_PX).measurements
    for one, truth in zip(found, small_smear(0).geometry, strict=True):
        assert one.head_length_um == pytest.approx(truth.head_length_um, rel=0.05)
        assert one.tail_length_um == pytest.approx(truth.tail_length_um, rel=0.07)


@pytest.mark.parametrize("form", ["jpeg", "png", "bmp", "lzw", "tiled", "jpeg tiff", "12-bit png"])
def test_a_truncated_file_is_not_half_read(form):
    whole = (LOSSLESS | NEARLY)[form]()
    with pytest.raises(InputError, match="damaged"):
        decode_image(whole[: len(whole) * 2 // 3])


def test_a_cut_jpeg_that_was_closed_again_is_not_half_grey():
    whole = NEARLY["jpeg"]()
    with pytest.raises(InputError, match="truncated"):
        decode_image(whole[: len(whole) // 2] + b"\xff\xd9")


def test_clipped_glass_stays_clipped_at_twelve_bits():
    assert np.median(decode_image(tiff(np.minimum(RGB * np.uint16(24), 4095)))) == 255


def test_a_huge_image_is_refused_from_its_header():
    png = saved(Image.new("1", (11_000, 10_000)), "PNG")
    big = tiff(None, shape=(10_000, 11_000), dtype=np.uint8)
    for header in (png[:100], big[:1000]):
        with pytest.raises(InputError, match="110 megapixels"):
            inspect_image(header)


@pytest.mark.parametrize(
    ("options", "um_per_px"),
    [
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.053, "PhysicalSizeY": 0.053}}, 0.053),
        ({"ome": True, "metadata": {"PhysicalSizeX": 53, "PhysicalSizeXUnit": "nm"}}, 0.053),
        ({"imagej": True, "resolution": (10, 10), "metadata": {"unit": "micron"}}, 0.1),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.65}}, 0.65),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.78}}, None),
        ({"imagej": True, "resolution": (254_000, 254_000), "metadata": {"unit": "inch"}}, None),
        ({"resolution": (254_000, 254_000), "resolutionunit": "inch"}, None),
    ],
)
def test_the_pixel_size_comes_from_microscope_metadata_alone(options, um_per_px):
    assert inspect_image(tiff(RGB, **options)).um_per_px == um_per_px


def test_pixels_that_are_not_square_are_refused():
    with pytest.raises(InputError, match="square"):
        inspect_image(tiff(RGB, ome=True, metadata={"PhysicalSizeX": 0.05, "PhysicalSizeY": 0.1}))


def pages(*images):
    first, *others = map(Image.fromarray, images)
    return saved(first, "TIFF", save_all=True, append_images=others)


def blurred(image, sigma):
    return gaussian_filter(image, (sigma, sigma, 0))


STACK = [blurred(RGB, 6), blurred(RGB, 2), RGB, blurred(RGB, 3)]
FIELDS = [small_smear(seed).image for seed in (0, 1, 2)]


@pytest.mark.parametrize(
    ("file", "planes", "is_stated"),
    [
        (lambda: pages(*FIELDS), (0, 1, 2), False),
        (lambda: tiff(np.stack(FIELDS), imagej=True, metadata={"axes": "ZYXS"}), (0, 1, 2), False),
        (lambda: pages(*STACK), (2,), False),
        (lambda: pages(*STACK, FIELDS[1]), (2, 4), False),
        (lambda: pages(RGB, RGB[::4, ::4]), (0,), False),
        (lambda: tiff(np.stack(STACK), ome=True, metadata={"axes": "ZYXS"}), (2,), True),
    ],
    ids=["fields", "imagej fields", "stack", "stack and field", "preview", "ome stack"],
)
def test_pages_are_fields_unless_they_show_one_scene(file, planes, is_stated):
    contents = inspect_image(file())
    assert contents.planes == planes
    assert contents.note is None if is_stated else "preprocess.tiff_pages" in contents.note


def test_the_setting_decides_what_pages_are():
    assert inspect_image(pages(*STACK), "fields").planes == (0, 1, 2, 3)
    assert len(inspect_image(pages(*FIELDS), "focus").planes) == 1
    assert np.array_equal(decode_image(pages(*STACK)), RGB)
    with pytest.raises(InputError, match="several fields"):
        decode_image(pages(*FIELDS))


@pytest.mark.parametrize("share", [0.34, 0.5, 0.99])
def test_a_truncated_stack_does_not_pass_for_a_shorter_one(share):
    for whole in (pages(*FIELDS), tiff(np.stack(FIELDS))):
        with pytest.raises(InputError, match="damaged"):
            inspect_image(whole[: int(len(whole) * share)])
