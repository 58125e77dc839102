"""HTJ2K through OpenJPH, which is several times faster than OpenJPEG and fails without a word."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxguard.staging._formats import codestream as cs
from jaxguard.staging._formats.codestream import Codestream, MainHeader, Segment, Style
from jaxguard.staging._formats.image import (
    Pixels,
    check_depth,
    codecs,
    invalid,
    run_planar_codec,
    sample_range,
)

WIDEST = 30
"""The most bits a sample may have for `decode_clamped`."""

_MARKERS = frozenset({cs.CAP, cs.COD, cs.QCD, cs.QCC, cs.COM})  # It skips most of the others.
_VERTICALLY_CAUSAL = 0x08
_UNQUANTIZED, _EXPOUNDED = 0, 2
_BLOCK_SAMPLES = 4096  # The most that a code-block has.
_MARKS = tuple(np.array([[91, 6, 117, 43, 78, 13], [37, 122, 11, 85, 50, 101]], np.uint8))


def can_decode(header: MainHeader, tile_segments: tuple[Segment, ...], style: Style) -> bool:
    return (
        all(marker in _MARKERS for marker, _ in header.segments)
        and all(marker == cs.COM for marker, _ in tile_segments)
        and style.blocks & ~_VERTICALLY_CAUSAL == cs.HT_BLOCKS
        and style.layers == header.rows.step == header.columns.step == 1
        and all(_takes_steps(s, style) for s in _quantizations(header))
    )


def _quantizations(header: MainHeader) -> Iterator[bytes]:
    start = {cs.QCD: 0, cs.QCC: cs.index_bytes(header.channels)}
    return (body[start[marker] :] for marker, body in header.segments if marker in start)


def _takes_steps(quantization: bytes, style: Style) -> bool:
    """It needs a step for each band, and crashes on a lossy band whose values pass 32 bits."""
    kind, width = (_UNQUANTIZED, 1) if style.reversible else (_EXPOUNDED, 2)
    if len(quantization) != 1 + width * (1 + 3 * style.levels) or quantization[0] & 31 != kind:
        return False
    guard_bits, exponent = quantization[0] >> 5, max(quantization[1::width]) >> 3
    return style.reversible or guard_bits + exponent <= WIDEST


def decode_lossless(stream: Codestream, out: Pixels) -> None:
    """Newer releases clamp a sample that passes the header's depth, so they get room to show it."""
    depth = stream.header.bit_depth
    if depth == 8 * out.itemsize:
        _run(stream, depth, 0, out)
        return
    _run(_as_signed(stream, 8 * out.itemsize), depth, 0, out.view(f"i{out.itemsize}"))
    if not stream.header.signed:
        out += 1 << depth - 1
    check_depth(out, depth)


def decode_clamped(stream: Codestream, reversible: bool, reduce: int, out: Pixels) -> None:
    """Lossy and reduced samples overshoot their range, and older OpenJPH wraps white to black.

    So it is told that the samples are wider and signed. The reversible wavelet then gives the same
    numbers with room to spare, and the irreversible one gives them with more bits of fraction.
    """
    header = stream.header
    depth, dtype = (15, np.int16) if header.bit_depth <= 12 else (WIDEST, np.int32)
    wide: Pixels = np.empty_like(out, dtype)
    _run(_as_signed(stream, depth), header.bit_depth, reduce, wide)
    fraction = 0 if reversible else depth - header.bit_depth
    low, high = (end << fraction for end in sample_range(header.bit_depth, signed=True))
    wide.clip(dtype(low), dtype(high), out=wide)
    wide += (1 << fraction) // 2 - (0 if header.signed else low)
    np.right_shift(wide, fraction, out=out, casting="unsafe")


def _as_signed(stream: Codestream, bit_depth: int) -> Codestream:
    return stream._replace(header=stream.header._replace(bit_depth=bit_depth, signed=True))


def _run(stream: Codestream, bit_depth: int, reduce: int, out: Pixels) -> None:
    """Older imagecodecs print a code-block's error and return, with the last row still unwritten.

    So that row's end is marked. An image may end as one mark does, but not as both do.
    """
    data = stream.to_bytes(_tripwire(bit_depth))
    ending = out[-1, -len(_MARKS[0]) :, -1]
    for mark in _MARKS:
        ending[:] = mark[: len(ending)]
        before = ending.tobytes()
        run_planar_codec(codecs().htj2k_decode, data, out.view(_NeverCleared), skipres=reduce)
        if ending.tobytes() != before:
            return
    raise invalid("a code-block is damaged or cut short")


class _NeverCleared(np.ndarray[Any, Any]):
    """imagecodecs starts by filling its output with zeros, which would wipe out the mark."""

    def fill(self, value: Any, /) -> None:
        pass


@functools.cache
def _tripwire(bit_depth: int) -> bytes:
    """Bytes that are no valid code-block or packet, and more of them than a code-block has.

    OpenJPH leaves out a code-block whose data is missing, even if the stream's lengths have been
    mended to hide the cut. With these behind the packets it reads them instead, and fails. A
    whole stream ends before them.
    """
    return b"\xff" * (_BLOCK_SAMPLES * (bit_depth + 8) // 8)
