"""PNG, JPEG and TIFF, and what holds for the files of every format."""

import io
import struct

import imagecodecs as ic
import jax
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings, strategies as st
from PIL import Image

import jaxguard as jg
from tests.staging import images
from tests.staging.images import assert_decodes_to, fault_of, noise, patched, pillow, quietly

RGB = noise((20, 24, 3))
FILES = images.one_of_each()
EACH_FILE = pytest.mark.parametrize("name", FILES)


def tiff(image):
    channels = image.shape[2]
    options = {"photometric": "rgb" if channels > 2 else "minisblack"}
    if channels in (2, 4):
        options["extrasample"] = "unassalpha"
    return ic.tiff_encode(image.squeeze(), **options)


def by_pillow(file, mode):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


@pytest.mark.parametrize("encode", [ic.png_encode, tiff])
@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_and_tiff_are_exact(encode, depth, channels):
    image = noise((20, 24, channels), depth)
    assert assert_decodes_to(encode(image), image).bit_depth == depth


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_shallow_png_is_not_stretched(depth):
    image = noise((5, 7), depth)
    assert assert_decodes_to(images.gray_png(image, depth), image).bit_depth == depth


def test_a_png_palette_is_expanded_with_its_alpha():
    indexed = Image.fromarray(RGB).quantize(16)
    for mode, options in ("RGB", {}), ("RGBA", {"transparency": bytes(range(16))}):
        file = pillow(indexed, "PNG", **options)
        assert_decodes_to(file, by_pillow(file, mode))


def test_a_png_palette_may_be_short_but_not_too_short():
    file = pillow(Image.fromarray(RGB).quantize(11), "PNG")
    assert_decodes_to(file, by_pillow(file, "RGB"))
    start, end = file.index(b"PLTE") - 4, file.index(b"IDAT") - 4
    shorter = file[:start] + images.png_chunk(b"PLTE", file[start + 8 : start + 38]) + file[end:]
    assert fault_of(shorter).kind == "sample_type_mismatch"
    assert fault_of(patched(file, start + 8, b"???")).kind == "invalid_stream"


def test_a_transparent_colour_adds_no_channel():
    assert_decodes_to(pillow(RGB, "PNG", transparency=(1, 2, 3)), RGB)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_jpeg_agrees_with_pillow(mode, options):
    file = pillow(RGB, "JPEG", mode, **options)
    assert_decodes_to(file, by_pillow(file, mode))
    assert_decodes_to(file + b"a camera's trailer", by_pillow(file, mode))


def test_twelve_bit_jpeg():
    image = noise((20, 24), 12)
    lossless = ic.jpeg8_encode(image, lossless=True, bitspersample=12)
    assert assert_decodes_to(lossless, image).bit_depth == 12
    lossy = images.group_of(ic.jpeg8_encode(image, level=100, bitspersample=12))
    np.testing.assert_allclose(np.asarray(lossy.array, int).squeeze(), image, atol=3)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}])
def test_a_jpeg_that_was_cut_and_closed_is_not_painted_grey(options):
    file = pillow(noise((64, 64, 3)), "JPEG", **options)
    for end in range(800, len(file) - 400, 37):
        assert fault_of(file[:end] + b"\xff\xd9").kind == "invalid_stream"


def test_a_jpeg_may_really_be_grey():
    gray = np.full((16, 16, 3), 128, np.uint8)
    assert_decodes_to(pillow(gray, "JPEG"), gray)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "f2", "f4"])
@pytest.mark.parametrize(
    "options", [{}, {"bigtiff": True, "byteorder": ">"}, {"tile": (16, 16), "compression": "zstd"}]
)
def test_tiff_sample_types(dtype, options):
    image = noise((20, 24), signed=True).astype(dtype)
    assert_decodes_to(ic.tiff_encode(image.copy(), **options), image)


def test_tiff_with_planes_or_packed_bits():
    planes = ic.tiff_encode(
        RGB.transpose(2, 0, 1).copy(), planarconfig="separate", photometric="rgb"
    )
    assert_decodes_to(planes, RGB)
    scan, mask = noise((20, 24), 12), noise((20, 24), 1)
    assert assert_decodes_to(ic.tiff_encode(scan, bitspersample=12), scan).bit_depth == 12
    assert assert_decodes_to(pillow(mask > 0, "TIFF", compression="group4"), mask).bit_depth == 1


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_tiff_colours_are_not_converted(mode):
    image = Image.fromarray(RGB).convert(mode)
    assert assert_decodes_to(pillow(image, "TIFF"), np.asarray(image)).color_space == mode.lower()


def test_adobes_inverted_inks_do_not_share_a_group_with_plain_ones():
    jpeg, tiff = pillow(RGB, "JPEG", "CMYK"), pillow(RGB, "TIFF", "CMYK")
    inverted, plain = jg.decode_batch([jpeg, tiff]).groups
    assert (inverted.color_space, plain.color_space) == ("inverted_cmyk", "cmyk")
    np.testing.assert_array_equal(255 - inverted.array[0], by_pillow(jpeg, "CMYK"))
    assert_decodes_to(jpeg, by_pillow(jpeg, "RGB"), color="rgb")


@pytest.mark.parametrize("mode", ["L", "RGB", "YCbCr"])
def test_jpeg_in_tiff(mode):
    file = pillow(RGB, "TIFF", mode, compression="jpeg")
    assert_decodes_to(file, by_pillow(file, "L" if mode == "L" else "RGB"))


def test_a_tiff_palette_has_sixteen_bits():
    indices, colors = noise((20, 24)), noise((3, 256), 16)
    file = ic.tiff_encode(indices, photometric="palette", colormap=colors)
    assert_decodes_to(file, colors.T[indices])


def test_rgb_on_request():
    gray, rgba = noise((20, 24, 1)), noise((20, 24, 4))
    inverted = ic.tiff_encode(gray[..., 0], photometric="miniswhite")
    assert assert_decodes_to(inverted, gray).color_space == "inverted_gray"
    assert_decodes_to(inverted, (255 - gray).repeat(3, -1), color="rgb")
    assert_decodes_to(ic.png_encode(gray), gray.repeat(3, -1), color="rgb")
    assert_decodes_to(ic.png_encode(rgba), rgba[..., :3], color="rgb")
    inks = pillow(Image.frombytes("CMYK", (24, 20), rgba.tobytes()), "TIFF")
    assert_decodes_to(inks, by_pillow(inks, "RGB"), color="rgb")


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_a_type_that_jax_would_narrow(dtype):
    image = np.full((4, 5), 2**32 + 5, dtype)
    fault = fault_of(ic.tiff_encode(image))
    assert (fault.kind, fault.dtype) == ("unsupported_dtype", dtype)
    with jax.enable_x64(True):
        assert_decodes_to(ic.tiff_encode(image), image)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_further_frames_are_not_dropped_in_silence(format):
    file = pillow(RGB, format, save_all=True, append_images=[Image.fromarray(RGB[::-1])])
    assert fault_of(file).kind == "unsupported_codec_contract"


def test_overviews_behind_a_tiff_are_no_further_frames():
    file = ic.tiff_encode(RGB[::2, ::2].copy(), subfiletype=1, appendto=ic.tiff_encode(RGB))
    assert_decodes_to(file, RGB)


def by_tifffile(image, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, image, **options)
    return file.getvalue()


def test_rgb_drops_alpha_and_no_other_band():
    four = noise((20, 24, 4))
    for file in tiff(four), pillow(four):
        assert_decodes_to(file, four[:8, :, :3], color="rgb", region=np.s_[:8, :])
    for file in (
        by_tifffile(RGB, photometric="minisblack", planarconfig="contig"),
        by_tifffile(four, photometric="rgb", extrasamples=["unspecified"]),
        images.classic(four),
        images.jp2(images.classic(RGB), images.enumerated_colors(17)),
    ):
        assert "RGB would lose" in fault_of(file, color="rgb").message


@pytest.mark.parametrize("imagej", [True, False])
def test_a_stack_behind_one_directory_is_not_its_first_frame(imagej):
    stack = noise((5, 8, 8), 16)
    file = by_tifffile(stack, imagej=imagej, truncate=True)
    assert "a stack of 5 frames" in fault_of(file).message
    assert_decodes_to(file, stack[0], page=0)


def test_pages_are_chosen_and_overviews_do_not_count():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in RGB, RGB[::-1]:
            writer.write(page)
            writer.write(page[::2, ::2], subfiletype=1)
    file = file.getvalue()
    assert "several pages" in fault_of(file).message
    batch = quietly([file, file, file, FILES["png"]], page=[1, 0, 2, 1])
    np.testing.assert_array_equal(batch.groups[0].array, [RGB[::-1], RGB])
    assert [fault.index for fault in batch.errors] == [2, 3]


@pytest.mark.parametrize("stray", [b"\0\0", b"junk\xff\0", b"\xff\xd0"])
def test_stray_bytes_between_jpeg_segments(stray):
    file = FILES["jpeg"]
    assert_decodes_to(file[:20] + stray + file[20:], by_pillow(file, "RGB"))


@pytest.mark.parametrize("name", ["WebP", "GIF", "BMP", "QOI", "TGA", "PCX", "SGI", "ICNS"])
def test_another_format_is_named(name):
    fault = fault_of(pillow(RGB, name))
    assert fault.kind == "unsupported_codec_contract"
    assert f"its format is {name}," in fault.message


def test_a_tile_without_samples_may_be_absent():
    image = noise((16, 16))
    stream = images.with_components(images.classic(image, resolutions=2), step=(4, 1))
    stream = patched(stream, images.SIZ_GRID, struct.pack(">6I", 64, 16, 0, 0, 62, 16))
    if errors := quietly([stream]).errors:
        assert "upgrade imagecodecs" in errors[0].help  # The one for Python 3.11 cannot subsample.
    else:
        assert_decodes_to(stream, image)
    assert "only 1 of its 2 tiles" in fault_of(patched(stream, 24, struct.pack(">I", 60))).message


def test_only_jpeg_2000_is_reduced():
    assert fault_of(FILES["png"], reduce=1).kind == "unsupported_codec_contract"


@EACH_FILE
def test_no_cut_gives_pixels(name):
    file = FILES[name]
    assert len(quietly([file]).groups) == 1
    batch = quietly([file[:end] for end in range(len(file))])
    assert not batch.groups
    assert {fault.kind for fault in batch.errors} == {"invalid_stream"}


@EACH_FILE
def test_the_pixel_limit(name):
    assert not quietly([FILES[name]], max_pixels=20 * 24).errors
    assert fault_of(FILES[name], max_pixels=20 * 24 - 1).kind == "size_overflow"


def test_huge_headers_are_refused_by_default():
    jpeg, tiff = FILES["jpeg"], FILES["tiff"]
    files = [
        images.with_size(FILES["j2k"], 2**32 - 1, 2**32 - 1),
        images.with_size(FILES["ht"], 60_000, 60_000),
        images.gray_png(noise((4, 4)), 8, height=2**31 - 1),
        patched(jpeg, jpeg.index(b"\xff\xc0") + 5, b"\xf0\0\xf0\0"),
        patched(tiff, tiff.index(struct.pack("<HHI", 256, 4, 1)) + 8, b"\xff\xff\xff\x7f"),
    ]
    assert [fault.kind for fault in quietly(files).errors] == ["size_overflow"] * 5


@images.DAMAGES_HT
@EACH_FILE
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    options=st.sampled_from([{}, {"reduce": 1}, {"region": np.s_[2:9, 18:]}]),
)
def test_damaged_files_are_decoded_or_refused_by_name(name, seed, options):
    rng, file = np.random.default_rng(seed), np.frombuffer(FILES[name], np.uint8)
    damaged = np.tile(file, (60, 1))
    for copy in damaged:  # Headers are at the start, and TIFF's sometimes at the end.
        places = rng.integers(-120, 220, rng.integers(1, 4)) % len(file)
        copy[places] = rng.choice(
            [0, 1, 2, 0x7F, 0x80, 0xFF, *rng.integers(0, 256, 4)], len(places)
        )
    batch = quietly(damaged, max_pixels=10_000, **options)
    found = [i for group in batch.groups for i in group.source_indices]
    assert sorted(found + [fault.index for fault in batch.errors]) == list(range(60))
    assert {fault.kind for fault in batch.errors} <= set(jg.DecodeKind) - {"infrastructure"}
