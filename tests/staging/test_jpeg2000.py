import inspect
import io
import struct

import imagecodecs as ic
import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image, ImageCms

from tests.staging import images
from tests.staging.images import (
    assert_decodes_to,
    box,
    classic,
    enumerated_colors,
    fault_of,
    group_of,
    ht,
    jp2,
    noise,
    patched,
    pillow,
    with_components,
    with_segment,
)

RGB, GRAY = noise((20, 24, 3)), noise((20, 24))
BOTH_CODERS = pytest.mark.parametrize("encode", [classic, ht])
HAS_SKIPRES = "skipres" in inspect.signature(ic.jpeg2k_decode).parameters


def low_pass(image, times):
    """The 5/3 wavelet's LL band, by the lifting steps of T.800 annex F, clamped to 8 bits."""
    band = image.astype(int)
    for _ in range(2 * times):
        padded = np.pad(band, ((2, 2 + len(band) % 2), (0, 0)), "reflect")
        even, odd = padded[0::2], padded[1::2]
        high = odd[:-1] - (even[:-1] + even[1:]) // 2
        band = (even[1:-1] + (high[:-1] + high[1:] + 2) // 4).T
    return band.clip(0, 255).astype(np.uint8)


@BOTH_CODERS
@given(
    shape=st.tuples(st.integers(2, 40), st.integers(5, 40), st.sampled_from([1, 2, 3, 4, 5])),
    depth=st.integers(2, 20),
    signed=st.booleans(),
    boxed=st.booleans(),
)
def test_lossless_samples_come_back_as_stored(encode, shape, depth, signed, boxed):
    image = noise(shape, depth, signed)
    stream = encode(image, depth)
    group = assert_decodes_to(jp2(stream) if boxed else stream, image)
    assert (group.bit_depth, group.signed) == (depth, signed)


@pytest.mark.parametrize("depth", [8, 12, 16, 20, 30])
@pytest.mark.parametrize("signed", [False, True])
def test_ht_from_another_encoder_is_exact(depth, signed):
    image = noise((20, 24, 3), depth, signed)
    assert_decodes_to(ht(image, depth).replace(b"OpenJPH", b"Another"), image)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_lossy_ht_does_not_turn_white_into_black(dtype):
    limits = np.iinfo(dtype)
    image = np.where(noise((64, 64, 3)) > 127, limits.max, limits.min).astype(dtype)
    stream = ht(image, level=0.02, reversible=False)
    difference = np.asarray(group_of(stream).array[0], int) - ic.jpeg2k_decode(stream)
    assert np.abs(difference).max() <= limits.bits // 4


@pytest.mark.parametrize("progression", ["LRCP", "RLCP", "RPCL", "PCRL", "CPRL"])
def test_tiles_offsets_layers_and_precincts(progression):
    image = noise((70, 50, 3))
    options = {"tile_size": (32, 32), "offset": (5, 3), "tile_offset": (1, 2), "num_resolutions": 3}
    layers = {"quality_layers": [20, 5, 0], "precinct_size": (16, 16), "codeblock_size": (8, 8)}
    assert_decodes_to(pillow(image, progression=progression, **options, **layers), image)


@BOTH_CODERS
@pytest.mark.parametrize("step", [(2, 1), (2, 2), (4, 3)])
def test_components_that_are_subsampled_alike_fit_one_array(encode, step, capfd):
    stream = images.with_size(with_components(encode(RGB), step=step), 20 * step[1], 24 * step[0])
    assert_decodes_to(stream, RGB)
    assert capfd.readouterr().err == ""


def test_profiles_and_sycc_are_not_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    wide = noise((20, 24, 3), 16)
    assert_decodes_to(jp2(classic(wide), box(b"colr", b"\2\0\0", profile)), wide)
    assert assert_decodes_to(jp2(classic(RGB), enumerated_colors(18)), RGB).color_space == "ycbcr"


def test_rgb_on_request_follows_the_channel_definitions():
    backwards = box(b"cdef", struct.pack(">10H", 3, 0, 0, 3, 1, 0, 2, 2, 0, 1))
    file = jp2(classic(RGB), enumerated_colors(18), backwards)
    assert assert_decodes_to(file, RGB).color_channels == (2, 1, 0)
    group = group_of(file, color="rgb")
    expected = Image.frombytes("YCbCr", (24, 20), RGB[..., ::-1].tobytes()).convert("RGB")
    np.testing.assert_allclose(np.asarray(group.array[0], int), np.asarray(expected), atol=1)
    assert (group.color_space, group.color_channels) == ("rgb", (0, 1, 2))


@pytest.mark.parametrize(("depth", "signed"), [(8, False), (12, False), (12, True), (32, False)])
def test_a_palette_is_expanded(depth, signed):
    table, indices = noise((200, 3), depth, signed), noise((70, 24)) % 200
    file = jp2(classic(indices), images.jp2_palette(table, depth - 1 | signed << 7))
    assert assert_decodes_to(file, table[indices]).bit_depth == depth
    assert_decodes_to(file, table[indices][3:9, 5:], region=np.s_[3:9, 5:])
    assert fault_of(file, reduce=1).kind == "unsupported_codec_contract"


@pytest.mark.parametrize("reduce", [1, 2])
@pytest.mark.parametrize(
    "encode",
    [
        ht,
        pillow,
        lambda image: pillow(image, progression="RPCL", precinct_size=(32, 32), num_resolutions=4),
        lambda image: pillow(image, progression="RLCP", quality_layers=[10, 0]),
    ],
)
def test_a_reduced_image_is_the_wavelets_low_band(encode, reduce):
    image = np.where(noise((75, 66)) > 100, 255, 0).astype(np.uint8)  # Its edges overshoot.
    assert_decodes_to(encode(image), low_pass(image, reduce), reduce=reduce)


def test_reducing_tiled_lossy_colour_agrees_with_pillow():
    file = pillow(noise((64, 96, 3)), irreversible=True, tile_size=(32, 32), num_resolutions=4)
    reference = Image.open(io.BytesIO(file))
    reference.reduce = 2
    reference.load()
    assert_decodes_to(file, np.asarray(reference), reduce=2)


def test_reducing_in_component_order_needs_a_newer_imagecodecs():
    image = noise((64, 64))
    file = pillow(image, progression="CPRL")
    if HAS_SKIPRES:
        assert_decodes_to(file, low_pass(image, 1), reduce=1)
    else:
        assert "upgrade imagecodecs" in fault_of(file, reduce=1).help


@pytest.mark.parametrize(
    "file",
    [
        pillow(noise((70, 90, 3)), tile_size=(32, 16), num_resolutions=3),
        pillow(
            noise((70, 90)),
            tile_size=(32, 32),
            offset=(6, 2),
            tile_offset=(4, 0),
            num_resolutions=3,
        ),
        ht(noise((70, 90, 3)), tile=(25, 17), tilepart=1, tlm=True),
        ht(noise((70, 90)), tile=(32, 32), level=0.02, reversible=False),
    ],
    ids=["classic", "offset", "ht", "lossy-ht"],
)
@given(data=st.data(), reduce=st.integers(0, 1))
def test_a_region_is_that_part_of_the_whole(file, data, reduce):
    whole = np.asarray(group_of(file, reduce=reduce).array)[0]
    ends = [st.sets(st.integers(0, size), min_size=2, max_size=2) for size in whole.shape[:2]]
    region = tuple(slice(*sorted(data.draw(each))) for each in ends)
    assert_decodes_to(file, whole[region], reduce=reduce, region=region)


def test_a_region_decodes_only_its_tiles(monkeypatch):
    file, decode, shapes = ht(noise((64, 64)), tile=(16, 16)), ic.htj2k_decode, []

    def spy(data, out, **options):
        shapes.append(out.shape)
        return decode(data, out=out, **options)

    monkeypatch.setattr(ic, "htj2k_decode", spy)
    group_of(file, region=np.s_[20:30, 30:40])
    assert shapes == [(16, 32, 1)]


@BOTH_CODERS
def test_a_last_tile_of_unstated_length(encode):
    stream = encode(RGB)
    assert_decodes_to(patched(stream, stream.index(b"\xff\x90") + 6, bytes(4)), RGB)


@BOTH_CODERS
@pytest.mark.parametrize("comment", [b"\xff\x90\x00\x0a", bytes(2000)], ids=["like SOT", "long"])
def test_an_unusual_main_header(encode, comment):
    assert_decodes_to(with_segment(encode(RGB), 0xFF64, bytes(2) + comment), RGB)


def test_an_ht_image_may_end_as_the_mark_for_an_unfinished_one_does():
    for value in range(256):
        image = np.full((3, 1), value, np.uint8)
        assert group_of(ht(image)).array[0, -1, 0, 0] == value


@images.DAMAGES_HT
@BOTH_CODERS
@pytest.mark.parametrize("stated", [True, False])
def test_a_cut_is_found_even_when_the_lengths_are_mended(encode, stated):
    stream = encode(noise((64, 64, 3)))
    tile = stream.index(b"\xff\x90")
    for end in np.linspace(tile + 40, len(stream) - 3, 25).astype(int):
        length = struct.pack(">I", end - tile if stated else 0)
        assert (
            fault_of(patched(stream[:end], tile + 6, length) + b"\xff\xd9").kind == "invalid_stream"
        )


def test_a_quantization_step_that_would_crash_the_fast_codec():
    stream = ht(RGB, level=0.02, reversible=False)
    assert (
        fault_of(patched(stream, stream.index(b"\xff\x5c") + 5, b"\xff")).kind == "invalid_stream"
    )


def test_missing_tiles_and_tile_parts_are_found():
    stream = ht(GRAY, tile=(16, 16), tilepart=1)
    starts = [at for at in range(len(stream)) if stream.startswith(b"\xff\x90\x00\x0a", at)]
    assert {fault_of(stream[:at] + b"\xff\xd9").kind for at in starts} == {"invalid_stream"}


STREAM = classic(RGB)
COD = STREAM.index(b"\xff\x52")
REFUSED = {
    "subsampled 1x1, 2x2, 1x1": with_components(STREAM, step=(2, 2), only=1),
    "unsigned 8-bit and unsigned 12-bit": with_components(STREAM, depth=11, only=2),
    "unsigned 8-bit and signed 8-bit": with_components(STREAM, depth=0x87, only=2),
    "marker FF76": with_segment(STREAM, 0xFF76, bytes(4)),
    "Part 2": patched(STREAM, 6, b"\x80\x00"),
    "beyond Part 1": with_segment(STREAM, 0xFF50, b"\x40\0\0\0\0\0"),
    "not in Part 1": patched(STREAM, COD + 13, b"\2"),
    "mixes HT and classic": patched(STREAM, COD + 12, b"\xc0"),
    "region of interest": with_segment(ht(RGB), 0xFF5E, b"\0\0\3"),
    "several codestreams": jp2(STREAM) + box(b"jp2c", STREAM),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_one_array_or_the_codecs_cannot_do_is_refused_by_name(cause):
    fault = fault_of(REFUSED[cause])
    assert fault.kind == "unsupported_codec_contract"
    assert cause in fault.message


@pytest.mark.parametrize(
    "file",
    [
        jp2(STREAM, depth=11),
        jp2(STREAM, depth=0x87),
        jp2(classic(GRAY), images.jp2_palette(noise((100, 3)), 7)),
        ht(noise((20, 24), 14), 12),
    ],
    ids=["depth", "sign", "index", "range"],
)
def test_samples_that_disagree_with_their_header(file):
    assert fault_of(file).kind == "sample_type_mismatch"


@pytest.mark.parametrize("depth", [25, 38])
def test_a_depth_that_no_codec_has(depth):
    assert fault_of(with_components(STREAM, depth=depth - 1)).kind == "unsupported_dtype"


def test_a_header_cannot_promise_more_packets_than_the_stream_has_bytes():
    small_precincts = pillow(GRAY, no_jp2=True, precinct_size=(16, 16), num_resolutions=2)
    assert "too short" in fault_of(images.with_size(small_precincts, 10_000, 10_000)).message


def test_too_many_halvings():
    fault = fault_of(pillow(GRAY, num_resolutions=3), reduce=3)
    assert fault.kind == "unsupported_codec_contract"
    assert "2 wavelet levels" in fault.message
