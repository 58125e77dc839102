"""A JPEG 2000 codestream: OpenJPH for the HT streams that it can do, OpenJPEG for the rest."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxguard.staging.faults import dtype_refusal
from jaxguard.staging.formats import codestream as cs, editing
from jaxguard.staging.formats.codestream import Codestream, Header, Segment, Style
from jaxguard.staging.formats.image import (
    Image,
    ImageInfo,
    Pixels,
    Request,
    check_depth,
    codecs,
    describe,
    invalid,
    run_codec,
    sample_range,
    unsupported,
)

SIGNATURE = b"\xff\x4f\xff\x51"

_OPENJPH_MARKERS = frozenset({cs.CAP, cs.COD, cs.QCD, cs.QCC, cs.COM})  # It skips most others.
_VERTICALLY_CAUSAL = 0x08
_BLOCK_SAMPLES = 4096  # The most that a code-block has.
_WIDEST_HT = 30


class _Coding(NamedTuple):
    """What follows from a stream's headers, whatever its packets hold."""

    info: ImageInfo
    styles: list[Style]
    least_packets: int
    openjph: bool
    lossless: bool


def read(data: bytes, request: Request) -> Image:
    return from_codestream(cs.parse(memoryview(data), request.max_pixels), request)


def from_codestream(stream: Codestream, request: Request) -> Image:
    whole, reduce = stream.header, request.reduce
    coding = _coding(whole, stream.tile_segments(), reduce)
    # A packet takes a byte or more, and the codecs allocate for each that the header promises.
    if coding.least_packets > sum(len(part.packets) for part in stream.parts):
        raise invalid(f"the codestream is too short for its {coding.least_packets} packets")
    info, origin = coding.info, (0, 0)
    if request.region and all(
        range(n)[cut] for n, cut in zip(info.shape, request.region, strict=False)
    ):
        stream = editing.keep_tiles(stream, request.region, reduce)
        info = info._replace(shape=stream.header.shape(reduce))
        origin = (
            stream.header.rows.samples(reduce).start - whole.rows.samples(reduce).start,
            stream.header.columns.samples(reduce).start - whole.columns.samples(reduce).start,
        )
    if coding.openjph and coding.lossless and not reduce:
        decode = functools.partial(_decode_ht, stream)
    elif coding.openjph:
        decode = functools.partial(_decode_ht_clamped, stream, coding.styles[0].reversible, reduce)
    else:
        decode = _classic_decoder(stream, coding.styles, request)
    on_gpu = not reduce and _suits_nvjpeg2000(whole)
    return Image(info, decode, origin, stream.to_bytes if on_gpu else None)


@functools.lru_cache(maxsize=16)
def _coding(header: Header, tile_segments: tuple[Segment, ...], reduce: int) -> _Coding:
    segments = dict.fromkeys(header.segments + tile_segments)
    markers = {marker for marker, _ in segments}
    styles = [cs.read_style(*s, header.channels) for s in segments if s[0] in (cs.COD, cs.COC)]
    levels = min(style.levels for style in styles)
    if reduce > levels or not all(header.shape(reduce)):
        raise unsupported(
            f"the image cannot be halved {reduce} times: it has {levels} wavelet levels",
            "ask for a smaller `reduce`",
        )
    if cs.RGN in markers and any(style.blocks & cs.HT_BLOCKS for style in styles):
        raise unsupported("no codec here decodes HT code-blocks with a region of interest")
    openjph = (
        markers <= _OPENJPH_MARKERS
        and all(marker == cs.COM for marker, _ in tile_segments)
        and styles[0].blocks & ~_VERTICALLY_CAUSAL == cs.HT_BLOCKS
        and styles[0].layers == header.rows.step == header.columns.step == 1
    )
    # Any other encoder may have dropped bit-planes to meet a rate. OpenJPH has no way to.
    by_openjph = any(m == cs.COM and body[2:].startswith(b"OpenJPH") for m, body in segments)
    lossless = by_openjph and styles[0].reversible
    if header.bit_depth > _WIDEST_HT and not (openjph and lossless and not reduce):
        message = f"no codec here decodes these {header.bit_depth}-bit samples exactly"
        raise dtype_refusal(None, message, f"encode at most {_WIDEST_HT} bits a sample")
    info = describe(header.shape(reduce), header.bit_depth, "i" if header.signed else "u")
    packets = 0 if markers & {cs.PPM, cs.PPT} else max(_precincts(header, s) for s in styles)
    return _Coding(info, styles, packets, openjph, lossless)


def _precincts(header: Header, style: Style) -> int:
    """At least how many precincts one component has."""
    return sum(
        (len(header.rows.samples(level)) >> (size >> 4))
        * (len(header.columns.samples(level)) >> (size & 15))
        for level, size in enumerate(reversed(style.precincts))
    )


def _suits_nvjpeg2000(header: Header) -> bool:
    plain_grid = all((axis.start, axis.step) == (0, 1) for axis in (header.rows, header.columns))
    lowest_depth = 9 if header.signed else 1
    return plain_grid and header.channels in (1, 3) and lowest_depth <= header.bit_depth <= 16


def _classic_decoder(
    stream: Codestream, styles: list[Style], request: Request
) -> Callable[[Pixels], None]:
    header, options = stream.header, {"numthreads": request.threads}
    if request.reduce or header.rows.step > 1 or header.columns.step > 1:
        if edited := editing.on_own_grid(stream, styles, request.reduce):
            stream = edited
        else:
            _check_skipres(header, request.reduce)
            options["skipres"] = request.reduce
    # Without its JP2 boxes, a stream gives the codec no profile or colour space to apply.
    return lambda out: _run(codecs().jpeg2k_decode, stream.to_bytes(), out, **options)


def _check_skipres(header: Header, reduce: int) -> None:
    """Only newer imagecodecs reduce or take subsampling, and they leave offsets out of the size."""
    problem = "a stream with this order of packets and grid of tiles"
    if "skipres" not in inspect.signature(codecs().jpeg2k_decode).parameters:
        raise unsupported(
            f"this imagecodecs cannot reduce or subsample {problem}",
            "upgrade imagecodecs, which needs Python 3.12 or later",
        )
    assumed = tuple(cs.ceil_div(size, 1 << reduce) for size in header.shape()[:2])
    if assumed != header.shape(reduce)[:2]:
        raise unsupported(f"imagecodecs cannot reduce {problem}", "decode it without `reduce`")


def _decode_ht(stream: Codestream, out: Pixels) -> None:
    _run(codecs().htj2k_decode, stream.to_bytes(_tripwire(stream.header)), out)
    check_depth(out, stream.header.bit_depth)


def _decode_ht_clamped(stream: Codestream, reversible: bool, reduce: int, out: Pixels) -> None:
    """Lossy and reduced samples overshoot their range, and OpenJPH wraps them: white turns black.

    So it is told that the samples are wider and signed. The reversible wavelet then gives the same
    numbers with room to spare, and the irreversible one gives them with more bits of fraction.
    """
    header = stream.header
    depth, dtype = (15, np.int16) if header.bit_depth <= 12 else (_WIDEST_HT, np.int32)
    wider = stream._replace(header=header._replace(bit_depth=depth, signed=True))
    wide = np.empty_like(out, dtype)
    _run(codecs().htj2k_decode, wider.to_bytes(_tripwire(header)), wide, skipres=reduce)
    if not reversible and (fraction := depth - header.bit_depth):
        wide += 1 << fraction - 1
        wide >>= fraction
    low, high = sample_range(header.bit_depth, signed=True)
    wide.clip(low, high, out=wide)
    np.subtract(wide, 0 if header.signed else low, out=out, casting="unsafe")


def _tripwire(header: Header) -> bytes:
    """Bytes that are no valid code-block or packet, and more of them than a code-block has.

    OpenJPH leaves out a code-block whose data is missing, even if the stream's lengths have been
    mended to hide the cut. With these behind the packets it reads them instead, and fails. A
    whole stream ends before them.
    """
    return b"\xff" * (_BLOCK_SAMPLES * (header.bit_depth + 8) // 8)


def _run(codec: Callable[..., Pixels], data: bytes, out: Pixels, **options: Any) -> None:
    planar = not out.flags.c_contiguous
    run_codec(codec, data, out.transpose(2, 0, 1) if planar else out, planar=planar, **options)
