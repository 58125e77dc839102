"""The syntax of a JPEG 2000 codestream (ITU-T T.800 annex A, T.814): read, checked and written.

The codecs decode much of what is cut short, and skip markers that they do not know, without a word.
So every length is followed here, to the end marker, before a codec sees the data.
"""

import collections
import functools
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from jaxguard.staging._faults import dtype_refusal
from jaxguard.staging._formats.image import check_extent, invalid, unsupported

SOC, CAP, SIZ, COD, COC, TLM, PRF, PLM, PLT, CPF = (
    0xFF4F, 0xFF50, 0xFF51, 0xFF52, 0xFF53, 0xFF55, 0xFF56, 0xFF57, 0xFF58, 0xFF59,
)  # fmt: skip
QCD, QCC, RGN, POC, PPM, PPT, CRG, COM, SOT, SOD, EOC = (
    0xFF5C, 0xFF5D, 0xFF5E, 0xFF5F, 0xFF60, 0xFF61, 0xFF63, 0xFF64, 0xFF90, 0xFF93, 0xFFD9,
)  # fmt: skip
LRCP, RLCP, RPCL, PCRL, CPRL = range(5)
HT_BLOCKS = 0x40

# These only describe the stream or index it, and an index goes stale when the stream is edited.
_ADVISORY = frozenset({TLM, PRF, PLM, PLT, CPF, CRG})
_KNOWN = _ADVISORY | {CAP, COD, COC, QCD, QCC, RGN, POC, PPM, PPT, COM}
_BARE = range(0xFF30, 0xFF40)  # Reserved markers without a length.
_PART_2 = 0x8000  # In Rsiz.
_PART_15 = 1 << 17  # In Pcap.
_MIXED_BLOCKS = 0x80
_MAX_SEGMENTS = 1 << 16  # In one header.
_SHORT_HEADER = 1024
_FIRST_TILE = re.compile(re.escape(SOT.to_bytes(2)))

_WORD = struct.Struct(">H")
_SEGMENT = struct.Struct(">HH")
_SIZ = struct.Struct(">HHH8IH")
_SOT = struct.Struct(">HHHIBB")

Segment: TypeAlias = tuple[int, bytes]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class GridAxis(NamedTuple):
    """The image and its tiles along one axis of the reference grid, sampled every `step`."""

    start: int
    stop: int
    tile_start: int
    tile_size: int
    step: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.stop - self.tile_start, self.tile_size)

    def samples(self, reduce: int) -> range:
        stride = self.step << reduce
        return range(ceil_div(self.start, stride), ceil_div(self.stop, stride))

    def samples_in(self, tile: int) -> int:
        edge = self.tile_start + tile * self.tile_size
        start, stop = max(edge, self.start), min(edge + self.tile_size, self.stop)
        return ceil_div(stop, self.step) - ceil_div(start, self.step)


class Style(NamedTuple):
    """One COD or COC segment. Only COD has a `progression` and `layers`."""

    levels: int
    blocks: int
    reversible: bool
    precincts: bytes
    progression: int = LRCP
    layers: int = 1


class TilePart(NamedTuple):
    tile: int
    part: int
    parts: int
    segments: tuple[Segment, ...]
    packets: memoryview | bytes


class MainHeader(NamedTuple):
    """The main header, which the images of a data set tend to share byte for byte."""

    capabilities: int
    rows: GridAxis
    columns: GridAxis
    channels: int
    bit_depth: int
    signed: bool
    segments: tuple[Segment, ...]

    def shape(self, reduce: int = 0) -> tuple[int, int, int]:
        return len(self.rows.samples(reduce)), len(self.columns.samples(reduce)), self.channels


class Codestream(NamedTuple):
    header: MainHeader
    parts: list[TilePart]

    def tile_segments(self) -> tuple[Segment, ...]:
        return tuple([segment for part in self.parts for segment in part.segments])

    def to_bytes(self, padding: bytes = b"") -> bytes:
        """`padding` goes inside the last tile-part, after its packets."""
        pieces: list[bytes | memoryview] = [_header_bytes(self.header)]
        for part in self.parts:
            head = _segment_bytes(part.segments) + _WORD.pack(SOD)
            tail = padding if part is self.parts[-1] else b""
            length = _SOT.size + len(head) + len(part.packets) + len(tail)
            start = _SOT.pack(SOT, _SOT.size - 2, part.tile, length, part.part, part.parts)
            pieces += (start, head, part.packets, tail)
        pieces.append(_WORD.pack(EOC))
        return b"".join(pieces)


def parse(data: memoryview, max_pixels: int) -> Codestream:
    header, position = _usual_header(data, max_pixels) or _read_header(data, max_pixels)
    parts = _read_tile_parts(data, position)
    _check_tiles(header, parts)
    return Codestream(header, parts)


def _usual_header(data: memoryview, max_pixels: int) -> tuple[MainHeader, int] | None:
    """A short header with nothing in it that looks like its end is read once for all images."""
    ending = _FIRST_TILE.search(data, 0, _SHORT_HEADER)
    try:
        return _read_once(bytes(data[: ending.end()]), max_pixels) if ending else None
    except struct.error:
        return None


@functools.lru_cache(maxsize=16)
def _read_once(head: bytes, max_pixels: int) -> tuple[MainHeader, int]:
    return _read_header(memoryview(head), max_pixels)


def _read_segments(data: memoryview, position: int, last: int) -> tuple[tuple[Segment, ...], int]:
    """The segments that matter to decoding, up to the marker `last`, and that one's position."""
    segments: list[Segment] = []
    for _ in range(_MAX_SEGMENTS):
        (marker,) = _WORD.unpack_from(data, position)
        if marker == last:
            return tuple(segments), position
        if marker in _KNOWN:
            start, position = position + 4, position + 2 + _WORD.unpack_from(data, position + 2)[0]
            if marker not in _ADVISORY:
                segments.append((marker, data[start:position].tobytes()))
        elif marker in _BARE:
            position += 2
        elif marker < _BARE.start or marker in (SOC, SIZ, SOT, SOD, EOC):
            raise invalid(f"{marker:04X} stands where the next marker of a header should")
        else:
            raise unsupported(f"the codestream uses marker {marker:04X}, which is not known here")
    raise invalid(f"a header has more than {_MAX_SEGMENTS} segments")


def _read_header(data: memoryview, max_pixels: int) -> tuple[MainHeader, int]:
    """The main header, and the position of the first tile."""
    soc, siz, length = struct.unpack_from(">HHH", data)
    if (soc, siz) != (SOC, SIZ):
        raise invalid("the codestream does not start with SOC and SIZ")
    segments, position = _read_segments(data, 4 + length, SOT)
    header = MainHeader(*_read_siz(bytes(data[4 : 4 + length]), max_pixels), segments)
    markers = [marker for marker, _ in segments]
    if markers.count(COD) != 1 or markers.count(QCD) != 1:
        raise invalid("the main header needs one COD and one QCD segment")
    for marker, body in segments:
        if marker == CAP and struct.unpack_from(">I", body)[0] & ~_PART_15:
            raise unsupported("the codestream needs capabilities beyond Part 1 and HTJ2K")
    return header, position


def _read_siz(siz: bytes, max_pixels: int) -> tuple[int, GridAxis, GridAxis, int, int, bool]:
    _, capabilities, *grid, channels = struct.unpack_from(">HH8IH", siz)
    x1, y1, x0, y0, tile_width, tile_height, tile_x0, tile_y0 = grid
    check_extent(y1 - y0, x1 - x0, channels, max_pixels)
    components = siz[_SIZ.size - 2 :]
    if len(components) != 3 * channels:
        raise invalid(f"SIZ does not describe its {channels} components")
    depths, x_steps, y_steps = components[0::3], components[1::3], components[2::3]
    rows = GridAxis(y0, y1, tile_y0, tile_height, y_steps[0])
    columns = GridAxis(x0, x1, tile_x0, tile_width, x_steps[0])
    for axis in rows, columns:
        on_first_tile = axis.tile_start <= axis.start < axis.tile_start + axis.tile_size
        if not (on_first_tile and axis.step and axis.samples(0)):
            raise invalid("SIZ gives a grid of tiles or samples that misses the image")
    if capabilities & _PART_2:
        raise unsupported("the codestream uses extensions of JPEG 2000 Part 2")
    if len(set(x_steps)) > 1 or len(set(y_steps)) > 1:
        steps = ", ".join(f"{x}x{y}" for x, y in zip(x_steps[:8], y_steps[:8], strict=True))
        raise unsupported(f"one array cannot hold components subsampled {steps}")
    return capabilities, rows, columns, channels, *sample_type(depths)


def sample_type(depths: bytes) -> tuple[int, bool]:
    """The bit depth and sign that all components share. JP2 boxes code them as SIZ does."""
    types = [split_depth(depth) for depth in dict.fromkeys(depths)]
    if len(types) > 1:
        names = " and ".join(type_name(*each) for each in types[:4])
        raise unsupported(f"one array cannot hold {names} components")
    if types[0][0] > 32:
        message = f"no codec here decodes {type_name(*types[0])} samples"
        raise dtype_refusal(None, message, "encode at most 32 bits a sample")
    return types[0]


def split_depth(code: int) -> tuple[int, bool]:
    return (code & 0x7F) + 1, bool(code & 0x80)


def type_name(bit_depth: int, signed: bool) -> str:
    return f"{'signed' if signed else 'unsigned'} {bit_depth}-bit"


def _read_tile_parts(data: memoryview, position: int) -> list[TilePart]:
    parts = []
    while (marker := _WORD.unpack_from(data, position)[0]) == SOT:
        _, size, tile, length, part, count = _SOT.unpack_from(data, position)
        # A length of 0 means up to the end marker, which cannot occur inside the packets.
        end = position + length if length else bytes(data).rfind(_WORD.pack(EOC))
        if size != _SOT.size - 2 or not position < end <= len(data) - 2:
            raise invalid(f"the codestream is cut short in tile {tile}")
        segments, start = _read_segments(data[:end], position + _SOT.size, SOD)
        parts.append(TilePart(tile, part, count, segments, data[start + 2 : end]))
        position = end
    if marker != EOC:
        raise invalid(f"{marker:04X} stands where a tile or the end of the codestream should")
    return parts


def _check_tiles(header: MainHeader, parts: list[TilePart]) -> None:
    tiles = header.rows.tiles * header.columns.tiles
    found: dict[int, int] = collections.defaultdict(int)
    for part in parts:
        if part.tile >= tiles or part.part != found[part.tile]:
            raise invalid(f"part {part.part} of tile {part.tile} is out of place")
        found[part.tile] += 1
    if len(found) < tiles and _lacks_samples(header, found):
        raise invalid(f"the codestream has only {len(found)} of its {tiles} tiles")
    for part in parts:
        if part.parts > found[part.tile]:
            raise invalid(f"tile {part.tile} has only {found[part.tile]} of {part.parts} parts")


def _lacks_samples(header: MainHeader, found: Iterable[int]) -> bool:
    """Under subsampling a tile can lie between the samples, and then it may be left out."""
    present = 0
    for tile in found:
        row, column = divmod(tile, header.columns.tiles)
        present += header.rows.samples_in(row) * header.columns.samples_in(column)
    height, width, _ = header.shape()
    return present < height * width


def index_bytes(channels: int) -> int:
    """How long a component's number is, at the start of COC and QCC."""
    return 1 if channels <= 256 else 2


def style_offset(marker: int, channels: int) -> int:
    """Where the parameters that COD and COC share begin: at the number of levels."""
    return 5 if marker == COD else index_bytes(channels) + 1


def read_style(marker: int, body: bytes, channels: int) -> Style:
    offset = style_offset(marker, channels)
    levels, _, _, blocks, wavelet = struct.unpack_from(">5B", body, offset)
    style = Style(levels, blocks, wavelet == 1, body[offset + 5 :])
    flags, color_transform = body[offset - 1], 0
    if marker == COD:
        flags, progression, layers, color_transform = struct.unpack_from(">BBHB", body)
        style = style._replace(progression=progression, layers=layers)
    if flags > 7 or color_transform > 1 or wavelet > 1 or style.progression > CPRL:
        raise unsupported("the codestream uses a transform or an order that is not in Part 1")
    if blocks & _MIXED_BLOCKS:
        raise unsupported("the codestream mixes HT and classic code-blocks")
    if levels > 32 or len(style.precincts) != (levels + 1) * (flags & 1):
        raise invalid("a coding style does not fit its number of levels")
    return style


@functools.lru_cache(maxsize=16)
def _header_bytes(header: MainHeader) -> bytes:
    y, x = header.rows, header.columns
    grid = x.stop, y.stop, x.start, y.start, x.tile_size, y.tile_size, x.tile_start, y.tile_start
    component = bytes([header.bit_depth - 1 | header.signed << 7, x.step, y.step])
    length = _SIZ.size - 2 + 3 * header.channels
    siz = _SIZ.pack(SIZ, length, header.capabilities, *grid, header.channels)
    return _WORD.pack(SOC) + siz + component * header.channels + _segment_bytes(header.segments)


def _segment_bytes(segments: tuple[Segment, ...]) -> bytes:
    return b"".join([_SEGMENT.pack(marker, len(body) + 2) + body for marker, body in segments])
