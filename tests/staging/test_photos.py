"""Mixed sizes, orientations and stated signs."""

import io

import imagecodecs as ic
import numpy as np
import pytest
from PIL import Image, ImageOps

import jaxguard as jg
from jaxguard.staging import read_headers
from tests.staging.images import assert_decodes_to, classic, fault_of, ht, noise, pillow, quietly

RGB = noise((20, 24, 3))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_reported_and_applied_as_pillow_does(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = pillow(RGB, format, exif=exif)
    stored = np.asarray(Image.open(io.BytesIO(pillow(RGB, format))))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert assert_decodes_to(file, stored).orientations.tolist() == [orientation]
    assert_decodes_to(file, upright[2:, :9], upright=True, region=np.s_[2:, :9])
    headers = read_headers([b"junk", file], upright=True)
    assert headers.sizes.tolist() == [[0, 0], list(upright.shape[:2])]
    assert (headers.orientations.tolist(), headers.errors[0].index) == ([0, orientation], 0)


def test_broken_exif_costs_no_image():
    file = pillow(RGB, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert jg.decode_batch([file], upright=True).groups[0].orientations.tolist() == [1]


def test_mixed_sizes_become_one_array_with_their_extents():
    gray = noise((10, 30, 1))
    (group,) = quietly([ht(RGB), b"", ic.png_encode(gray)], size=(16, 26), color="rgb").groups
    expected = np.zeros((2, 16, 26, 3), np.uint8)
    expected[0, :, :24], expected[1, :10] = RGB[2:18], gray[:, 2:28]
    np.testing.assert_array_equal(group.array, expected)
    assert group.extents.tolist() == [[16, 24], [10, 26]]
    assert group.source_indices.tolist() == [0, 2]
    with pytest.raises(ValueError, match="size must be a height and a width"):
        jg.decode_batch([], size=224)


@pytest.mark.parametrize("encode", [classic, ht])
@pytest.mark.parametrize("depth", [12, 16])
def test_a_stated_sign_overrides_the_streams(encode, depth):
    values = noise((20, 24), depth, signed=True)
    bits = values.view("u2") & (1 << depth) - 1
    assert assert_decodes_to(encode(bits, depth), values, signed=True).signed
    assert_decodes_to(encode(values, depth), bits, signed=False)
    assert_decodes_to(encode(values, depth), values, signed=True)
    assert "other sign" in fault_of(ht(bits, depth), signed=True, reduce=1).message
