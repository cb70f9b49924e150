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


def blue_first(channels):
    metadata = {"axes": "CYX", "Channel": channels}
    return tiff(PLANAR[::-1], ome=True, photometric="minisblack", metadata=metadata)


def lut(colour):
    return np.outer(np.eye(3)[colour], np.arange(256)).astype(np.uint8)


def thumbnail_first(**options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::2, ::2], metadata=None, subfiletype=1, **options)
        writer.write(RGB, metadata=None)
    return file.getvalue()


def part_of_set(channels):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.tif">urn:{z}</UUID></TiffData>'
        for z in range(2)
    )
    xml = (
        '<?xml version="1.0"?><OME UUID="urn:1"><Image><Pixels DimensionOrder="XYCZT" SizeC="3" '
        f'SizeZ="2" SizeT="1" SizeX="384" SizeY="288">{channels}{planes}</Pixels></Image></OME>'
    )
    return tiff(RGB, metadata=None, description=xml)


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
    "webp": lambda: saved(PICTURE, "WEBP", lossless=True),
    "jpeg 2000": lambda: saved(PICTURE, "JPEG2000"),
    "ppm": lambda: saved(PICTURE, "PPM"),
    "channels named": lambda: blue_first({"Name": ["Blue", "TL green", "Red"]}),
    "channels coloured": lambda: blue_first({"Color": [65535, 16711935, -16776961]}),
    "channels named, in default colours": lambda: blue_first(
        {"Name": ["B", "G", "R"], "Color": [-16776961, 16711935, 65535]}
    ),
    "imagej luts": lambda: tiff(
        PLANAR[[1, 2, 0]],
        imagej=True,
        metadata={"axes": "CYX", "LUTs": [lut(1), lut(2), lut(0)]},
    ),
    "thumbnail first": lambda: thumbnail_first(subifds=1),
    "thumbnail on the first page": lambda: thumbnail_first(),
    "crop of a scan": lambda: tiff(RGB, metadata=None, description="Aperio Image Library v12"),
    "page of an imagej stack": lambda: tiff(
        RGB, metadata=None, description="ImageJ=1.54f\nimages=3\nslices=3\n"
    ),
    "part of an ome set": lambda: part_of_set('<Channel SamplesPerPixel="3"/>'),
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


INVERTED = 255 - GREY
GREY_FORMS = {
    "signed 16": lambda: tiff((GREY.astype("i4") * 257 - 32768).astype("i2")),
    "signed 12": lambda: tiff(GREY.astype("i2") * 16 - 2048),
    "signed 8": lambda: tiff((GREY.astype("i2") - 128).astype("i1")),
    "signed, from 0": lambda: tiff(GREY.astype("i2") * 16),
    "inverted 12": lambda: tiff(deep(INVERTED, 12), photometric="miniswhite"),
    "inverted 14": lambda: tiff(deep(INVERTED, 14), photometric="miniswhite"),
    "inverted 16": lambda: tiff(deep(INVERTED, 16), photometric="miniswhite"),
    "inverted float": lambda: tiff(INVERTED.astype("f4"), photometric="miniswhite"),
    "inverting lut": lambda: tiff(
        deep(INVERTED, 12), imagej=True, metadata={"LUTs": [255 - lut(0) - lut(1) - lut(2)]}
    ),
    "12-bit pgm": lambda: saved(Image.fromarray(deep(GREY, 12)), "PPM"),
    "12-bit jpeg 2000": lambda: saved(Image.fromarray(deep(GREY, 12)), "JPEG2000"),
}


@pytest.mark.parametrize("form", GREY_FORMS)
def test_any_coding_of_grey_keeps_its_contrast(form):
    grey = decode_image(GREY_FORMS[form]())[..., 0]
    assert np.abs(grey * (GREY.mean() / grey.mean()) - GREY).mean() < 0.5


@pytest.mark.parametrize("share", [0.2, 0.5, 0.95])
def test_a_half_copied_file_of_full_size_is_not_read(share):
    forms = LOSSLESS | NEARLY
    names = [
        "bmp",
        "png",
        "webp",
        "ppm",
        "jpeg",
        "bigtiff",
        "tiled",
        "planar",
        "lzw",
        "deflate",
        "ome",
        "imagej",
    ]
    names += ["jpeg 2000", "palette png", "jpeg tiff", "12-bit tiff", "grey tiff", "ome channels"]
    stacks = [pages(*FIELDS), tiff(np.stack(FIELDS)), one_header(FIELDS)]
    for whole in [*(forms[name]() for name in names), *stacks]:
        half = whole[: int(len(whole) * share)].ljust(len(whole), b"\0")
        with pytest.raises(InputError, match="damaged"):
            decode_image(half, inspect_image(half).planes[0])


def test_black_that_belongs_to_the_picture_is_no_damage():
    y, x = np.ogrid[:288, :384]
    bars, disc = (y >= 20) & (y < 268), np.hypot(y - 144, x - 192) < 130
    frame, tall_disc = bars & (x >= 30) & (x < 350), np.hypot(y - 120, x - 192) < 150
    for picture in (RGB * lit[..., None] for lit in (bars, disc, frame, tall_disc)):
        for file in (tiff(picture), tiff(picture, tile=(80, 80)), pages(picture)):
            assert np.array_equal(decode_image(file), picture)
        assert np.array_equal(decode_image(saved(Image.fromarray(picture), "BMP")), picture)
    assert decode_image(NEARLY["jpeg"]() + bytes(5000)).shape == RGB.shape


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (lambda: part_of_set("<Channel/>" * 3), "multi-file OME-TIFF"),
        (lambda: tiff(np.stack(FIELDS)[..., 1], imagej=True), "different scenes"),
        (lambda: tiff(GREY / np.float32(128) - 1), "black is unknown"),
        (lambda: saved(PICTURE, "GIF", append_images=[PICTURE.rotate(180)]), "animation"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(file, cause):
    with pytest.raises(InputError, match=cause):
        decode_image(file(), inspect_image(file()).planes[0])


@pytest.mark.parametrize(
    ("unit", "um"),
    {
        "nanometre": 1e-3,
        "Micrometres": 1,
        "\\u00B5m": 1,
        "cm": 1e4,
        "m": 1e6,
        "\\u00C5": 1e-4,
    }.items(),
)
def test_any_unit_of_length_gives_the_pixel_size(unit, um):
    imagej = tiff(RGB, imagej=True, resolution=(um / 0.05,) * 2, metadata={"unit": unit})
    symbol = {1e-3: "nm", 1: "µm", 1e4: "cm", 1e6: "m", 1e-4: "Å"}[um]
    ome = tiff(RGB, ome=True, metadata={"PhysicalSizeX": 0.05 / um, "PhysicalSizeXUnit": symbol})
    assert inspect_image(imagej).um_per_px == inspect_image(ome).um_per_px == 0.05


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
        ({"imagej": True, "resolution": (945, 945), "metadata": {"unit": "cm"}}, None),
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


def one_header(images):
    return tiff(np.stack(images), imagej=True, truncate=True, metadata={"axes": "ZYXS"})


def ome_z(images):
    return tiff(np.stack(images), ome=True, metadata={"axes": "ZYXS"})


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
        (lambda: ome_z(STACK), (2,), True),
        (lambda: ome_z([np.full_like(RGB, 220), *STACK]), (3,), True),
        (lambda: ome_z(FIELDS), (0, 1, 2), False),
        (lambda: one_header(FIELDS), (0, 1, 2), False),
        (lambda: one_header(STACK), (2,), False),
    ],
)
def test_pages_are_fields_unless_they_show_one_scene(file, planes, is_stated):
    contents = inspect_image(file())
    assert contents.planes == planes
    assert contents.note is None if is_stated else "preprocess.tiff_pages" in contents.note


def test_each_picture_behind_one_header_is_its_own():
    assert np.array_equal([decode_image(one_header(FIELDS), plane) for plane in range(3)], FIELDS)


def test_the_setting_decides_what_pages_are():
    assert inspect_image(pages(*STACK), "fields").planes == (0, 1, 2, 3)
    assert len(inspect_image(pages(*FIELDS), "focus").planes) == 1
    assert np.array_equal(decode_image(pages(*STACK)), RGB)
    with pytest.raises(InputError, match="several fields"):
        decode_image(pages(*FIELDS))


@pytest.mark.parametrize("share", [0.34, 0.5, 0.99])
def test_a_truncated_stack_does_not_pass_for_a_shorter_one(share):
    for whole in (pages(*FIELDS), tiff(np.stack(FIELDS)), one_header(FIELDS)):
        with pytest.raises(InputError, match="damaged"):
            inspect_image(whole[: int(len(whole) * share)])
