import io

import numpy as np
import pytest
from PIL import Image

from sperm_core.errors import InputError
from sperm_core.formats.images import decode_image
from tests.support import small_smear

RGB = small_smear(0).image


def saved(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "form"), [("RGB", "PNG"), ("RGBA", "PNG"), ("RGB", "BMP"), ("CMYK", "TIFF")]
)
def test_lossless_forms_give_the_same_pixels(mode, form):
    assert np.array_equal(decode_image(saved(Image.fromarray(RGB).convert(mode), form)), RGB)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(np.rot90(RGB))
    assert np.array_equal(decode_image(saved(on_its_side, "PNG", exif=exif)), RGB)


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_grey_keeps_its_contrast(bits):
    grey = RGB[..., 1]
    deep = decode_image(saved(Image.fromarray(grey.astype(np.uint16) << (bits - 8)), "TIFF"))
    assert deep[..., 0] / np.median(deep) == pytest.approx(grey / np.median(grey), abs=0.03)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "TIFF"])
def test_a_truncated_file_is_not_half_read(form):
    whole = saved(Image.fromarray(RGB), form)
    with pytest.raises(InputError):
        decode_image(whole[: len(whole) // 2])


def test_a_stack_is_not_taken_for_its_first_page():
    page = Image.fromarray(RGB)
    with pytest.raises(InputError, match="several pages"):
        decode_image(saved(page, "TIFF", save_all=True, append_images=[page]))


def test_a_huge_image_is_refused_from_its_header():
    header = saved(Image.new("1", (11_000, 10_000)), "PNG")[:100]
    with pytest.raises(InputError, match="110 megapixels"):
        decode_image(header)
