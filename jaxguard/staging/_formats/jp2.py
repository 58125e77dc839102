"""The JP2 and JPH containers (ITU-T T.800 annex I): the codestream, its colours and its palette."""

import struct
from collections.abc import Iterator

import numpy as np

from jaxguard.staging._formats import codestream as cs, jpeg2000
from jaxguard.staging._formats.image import (
    Image,
    ImageInfo,
    Request,
    check_extent,
    describe,
    invalid,
    mismatch,
    unsupported,
    with_palette,
)

SIGNATURE = b"\x00\x00\x00\x0cjP  \r\n\x87\n"

_BOX = struct.Struct(">I4s")
_DEPTHS_VARY = 0xFF
_ENUMERATED = 1
_BY_PALETTE = 1
_OPACITIES = (1, 2)  # Plain and premultiplied.
# `None` leaves it to the number of channels. Encoders write 0 for "not given".
_COLOR_SPACES = {0: None, 12: "cmyk", 16: "rgb", 17: "gray", 18: "ycbcr", 20: "rgb", 21: "rgb"}


def read(data: bytes, request: Request) -> Image:
    boxes = _read_boxes(memoryview(data))
    header = _read_boxes(boxes.get(b"jp2h", memoryview(b"")))
    if b"jp2c" not in boxes or b"ihdr" not in header:
        raise invalid("the file lacks its image header or its codestream")
    height, width, channels, depth = struct.unpack_from(">IIHB", header[b"ihdr"])
    check_extent(height, width, channels, request.max_pixels)
    stream = cs.parse(boxes[b"jp2c"], request.max_pixels)
    _check_agreement(stream.header, height, width, channels, depth)
    image = jpeg2000.from_codestream(stream, request)
    if b"pclr" in header:
        image = _expand_palette(image, header, request)
    definitions = _channel_definitions(header)
    alphas = {channel for channel, role, _ in definitions if role in _OPACITIES}
    return image._replace(info=_with_colors(image.info, header), alpha_channels=len(alphas))


def _read_boxes(data: memoryview) -> dict[bytes, memoryview]:
    """The first box of each type. Fewer bytes than make a box are padding."""
    boxes: dict[bytes, memoryview] = {}
    position = 0
    while position + _BOX.size <= len(data):
        length, name = _BOX.unpack_from(data, position)
        start = position + _BOX.size
        if length == 1:  # A length of 64 bits follows. One of 0 means the rest of the data.
            (length,), start = struct.unpack_from(">Q", data, start), start + 8
        position = position + length if length else len(data)
        if not start <= position <= len(data):
            raise invalid(f"the file is cut short in its {name.decode('latin-1')!r} box")
        if name == b"jp2c" and name in boxes:
            raise unsupported("the file holds several codestreams")
        boxes.setdefault(name, data[start:position])
    return boxes


def _check_agreement(
    stream: cs.MainHeader, height: int, width: int, channels: int, depth: int
) -> None:
    on_grid = stream.rows.stop - stream.rows.start, stream.columns.stop - stream.columns.start
    if (height, width) != on_grid and (height, width) != stream.shape()[:2]:
        raise invalid(
            f"the header gives {height} x {width} pixels, "
            f"and the codestream {on_grid[0]} x {on_grid[1]}"
        )
    stored = stream.bit_depth, stream.signed
    declared = stored if depth == _DEPTHS_VARY else cs.split_depth(depth)
    if (channels, declared) != (stream.channels, stored):
        raise mismatch(
            f"the header gives {channels} {cs.type_name(*declared)} components, "
            f"and the codestream {stream.channels} {cs.type_name(*stored)}"
        )


def _expand_palette(image: Image, header: dict[bytes, memoryview], request: Request) -> Image:
    box = header[b"pclr"]
    entries, columns = struct.unpack_from(">HB", box)
    mapping = list(struct.iter_unpack(">HBB", header.get(b"cmap", b"")))
    if not (entries and mapping) or any(column >= columns for _, _, column in mapping):
        raise invalid("the palette is empty, or no channel is mapped to it properly")
    has_only_indices = image.info.shape[2] == 1 and image.info.dtype.kind == "u"
    maps_only_indices = all((component, way) == (0, _BY_PALETTE) for component, way, _ in mapping)
    if not has_only_indices or not maps_only_indices:
        raise unsupported("the file mixes palette indices with other samples")
    if request.reduce:
        raise unsupported("reduced palette indices are no colours", "decode it without `reduce`")
    depth, signed = cs.sample_type(struct.unpack_from(f"{columns}s", box, 3)[0])
    shape = (*image.info.shape[:2], len(mapping))
    check_extent(*shape, request.max_pixels)
    info = describe(shape, depth, "i" if signed else "u")
    width = cs.ceil_div(depth, 8)
    (raw,) = struct.unpack_from(f"{entries * columns * width}s", box, 3 + columns)
    digits = np.frombuffer(raw, np.uint8).reshape(entries, columns, width)
    # An entry is big-endian, with its value in the low bits.
    values = digits @ 256 ** np.arange(width)[::-1]
    # The shift back fills with the sign bit in a signed type, and with zeros in an unsigned.
    unused_bits = 64 - depth
    values <<= unused_bits
    table = (values if signed else values.view(np.uint64)) >> unused_bits
    mapped_columns = [column for _, _, column in mapping]
    return with_palette(image, table[:, mapped_columns].astype(info.dtype), info)


def _channel_definitions(header: dict[bytes, memoryview]) -> Iterator[tuple[int, ...]]:
    """Each channel's number, its role, and the colour that it belongs to, counted from 1."""
    return struct.iter_unpack(">HHH", header.get(b"cdef", b"")[2:])


def _with_colors(info: ImageInfo, header: dict[bytes, memoryview]) -> ImageInfo:
    space = None  # An ICC profile is for grey or for RGB.
    if (box := header.get(b"colr")) and box[0] == _ENUMERATED:
        space = _COLOR_SPACES.get(struct.unpack_from(">I", box, 3)[0], "unknown")
    info = describe(info.shape, info.bit_depth, info.dtype.kind, space)
    definitions = _channel_definitions(header)
    channel_of = {color: channel for channel, role, color in definitions if role == 0}
    order = tuple(channel_of.get(color + 1, color) for color in info.color_channels)
    if len(set(order)) < len(order) or any(channel >= info.shape[2] for channel in order):
        raise invalid("the channel definitions do not give each colour a channel of its own")
    return info._replace(color_channels=order)
