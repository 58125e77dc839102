"""PNG. libpng, as imagecodecs sets it up, stretches low depths and adds alpha; both are undone."""

import functools
import struct

import numpy as np

from jaxguard.staging.formats.image import (
    Image,
    Pixels,
    Request,
    check_extent,
    codecs,
    describe,
    invalid,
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
    transparency = chunks.get(b"tRNS")
    if color_type == _PALETTE:
        depth, channels, transparency = 8, 4 if transparency else 3, None
    info = describe((height, width, channels), depth)
    return Image(info, functools.partial(_decode, data, depth, transparency))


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
