"""JPEG (ITU-T T.81). libjpeg paints whatever is missing grey, and imagecodecs drops its warning."""

import functools
import re
import struct

import numpy as np

from jaxguard.staging._formats import exif as _exif
from jaxguard.staging._formats.image import (
    Image,
    Pixels,
    Request,
    check_depth,
    check_extent,
    codecs,
    describe,
    invalid,
    run_codec,
    unsupported,
)

SIGNATURE = b"\xff\xd8\xff"

_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\x00\xff])")
_SCAN = 0xDA
_APP1, _APP14 = 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC} | {0xF7}  # The last is JPEG-LS.
_WITHOUT_LENGTH = frozenset({0x01, *range(0xD0, 0xD8)})
_LOSSLESS = 0xC3
_IN_ONE_PASS = frozenset({0xC0, 0xC1, _LOSSLESS})  # With Huffman codes.
_DECODABLE = _IN_ONE_PASS | {0xC2, 0xC9, 0xCA}
_FILLER = bytes(range(1, 255))


def read(data: bytes, request: Request) -> Image:
    process, frame, scan, is_adobes, exif = _read_headers(data)
    depth, height, width, channels = struct.unpack_from(">BHHB", data, frame)
    if process not in _DECODABLE or height == 0:
        raise unsupported(f"libjpeg cannot decode this kind of JPEG (SOF{process - 0xC0})")
    if not 2 <= depth <= 16:
        raise invalid(f"the header gives {depth} bits a sample")
    check_extent(height, width, channels, request.max_pixels)
    if (end := data.rfind(_END, scan)) < 0:
        raise invalid("the file is cut short: it has no end marker")
    inks = "inverted_cmyk" if is_adobes else "cmyk"  # In Adobe's files 0 is full ink.
    info = describe((height, width, channels), depth, "u", inks if channels == 4 else None)
    return Image(
        info,
        functools.partial(_decode, data, process, depth, end),
        orientation=_exif.orientation(exif),
    )


def _read_headers(data: bytes) -> tuple[int, int, int, bool, bytes]:
    """The frame's marker, where its fields and the first scan begin, Adobe's mark, and the EXIF."""
    position, frame, is_adobes, exif = 2, None, False, b""
    # As in libjpeg, stray bytes between segments are skipped.
    while match := _MARKER.search(data, position):
        marker, position = match[1][0], match.end()
        if marker == _SCAN and frame:
            return *frame, position, is_adobes, exif
        if marker in _WITHOUT_LENGTH:
            continue
        if marker in _FRAMES:
            frame = marker, position + 2
        is_adobes |= marker == _APP14 and data.startswith(b"Adobe", position + 2)
        start, position = position + 2, position + struct.unpack_from(">H", data, position)[0]
        if marker == _APP1 and not exif and data.startswith(b"Exif\0\0", start):
            exif = data[start:position]
    raise invalid("the headers do not lead to a frame and a scan")


def _decode(data: bytes, process: int, depth: int, end: int, out: Pixels) -> None:
    run_codec(codecs().jpeg8_decode, data, out)
    if process == _LOSSLESS:
        check_depth(out, depth)
    # A scan that stops early ends in mid-grey. Only such a scan reads bytes put behind it.
    if process in _IN_ONE_PASS and out[-1, -1, 0] == 1 << depth - 1:
        again = np.empty(out.shape, out.dtype)
        run_codec(codecs().jpeg8_decode, data[:end] + _FILLER + _END, again)
        if not np.array_equal(again, out):
            raise invalid("the scan ends before the image does")
