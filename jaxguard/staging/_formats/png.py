"""PNG. libpng, as imagecodecs sets it up, stretches low depths and adds alpha; both are undone."""

import functools
import struct
import zlib

import numpy as np

from jaxguard.staging._formats import exif
from jaxguard.staging._formats.image import (
    Image,
    Pixels,
    Request,
    check_extent,
    codecs,
    describe,
    invalid,
    mismatch,
    run_codec,
    unsupported,
)

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHUNK = struct.Struct(">I4s")
_CRC_BYTES = 4
_PALETTE = 3
_CHANNELS_AND_DEPTHS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    _PALETTE: (3, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}


def read(data: bytes, request: Request) -> Image:
    name, width, height, depth, color_type = struct.unpack_from(">4x4sIIBB", data, len(SIGNATURE))
    channels, depths = _CHANNELS_AND_DEPTHS.get(color_type, (0, ()))
    if name != b"IHDR" or depth not in depths:
        raise invalid("the file has no valid IHDR chunk")
    check_extent(height, width, channels, request.max_pixels)
    chunks = _find_chunks(data)
    if b"acTL" in chunks and struct.unpack_from(">8xI", data, chunks[b"acTL"].start)[0] > 1:
        raise unsupported("the file is an animation, not one image")
    orientation = exif.UPRIGHT
    if b"eXIf" in chunks:
        orientation = exif.orientation(data[chunks[b"eXIf"]][_CHUNK.size : -_CRC_BYTES])
    if color_type != _PALETTE:
        info = describe((height, width, channels), depth)
        decode = functools.partial(_decode, data, depth, chunks.get(b"tRNS"))
        return Image(info, decode, orientation=orientation, alpha_channels=int(channels in (2, 4)))
    if b"PLTE" not in chunks:
        raise invalid("the file has no palette")
    info = describe((height, width, channels + (b"tRNS" in chunks)), 8)
    return Image(
        info,
        functools.partial(_decode_indexed, data, depth, chunks[b"PLTE"]),
        orientation=orientation,
        alpha_channels=info.shape[2] - channels,
    )


def _find_chunks(data: bytes) -> dict[bytes, slice]:
    """Where the first chunk of each type lies. The codec does not notice every cut by itself."""
    chunks: dict[bytes, slice] = {}
    position = len(SIGNATURE)
    while b"IEND" not in chunks:
        length, name = _CHUNK.unpack_from(data, position)
        start, position = position, position + _CHUNK.size + length + _CRC_BYTES
        if position > len(data):
            raise invalid(f"the file is cut short in its {name.decode('latin-1')!r} chunk")
        if name not in chunks:
            chunks[name] = slice(start, position)
    if b"IDAT" not in chunks:
        raise invalid("the file has no image data")
    return chunks


def _decode(data: bytes, depth: int, transparency: slice | None, out: Pixels) -> None:
    if transparency:  # One colour is marked as clear, which is no channel.
        data = data[: transparency.start] + data[transparency.stop :]
    run_codec(codecs().png_decode, data, out)
    if depth < 8:  # The bits were repeated to fill the byte.
        np.right_shift(out, 8 - depth, out=out)


def _decode_indexed(data: bytes, depth: int, palette: slice, out: Pixels) -> None:
    """libpng paints an index past the palette black. With the palette filled up, it shows."""
    colors = data[palette][_CHUNK.size : -_CRC_BYTES]
    missing = (1 << depth) - len(colors) // 3
    if missing <= 0:
        return run_codec(codecs().png_decode, data, out)
    if not colors or len(colors) % 3 or data[palette] != _palette_chunk(colors):
        raise invalid("the palette is damaged")
    unused_red = min(set(range(256)).difference(colors[::3]))
    filled = _palette_chunk(colors + bytes([unused_red]) * 3 * missing)
    run_codec(codecs().png_decode, data[: palette.start] + filled + data[palette.stop :], out)
    if (out[..., 0] == unused_red).any():
        raise mismatch(f"a pixel's index is past the palette's {len(colors) // 3} colours")


def _palette_chunk(colors: bytes) -> bytes:
    checksum = zlib.crc32(b"PLTE" + colors).to_bytes(_CRC_BYTES)
    return _CHUNK.pack(len(colors), b"PLTE") + colors + checksum
