"""A JPEG 2000 codestream: OpenJPH for the HT streams that it can do, OpenJPEG for the rest."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from jaxguard.staging._faults import dtype_refusal
from jaxguard.staging._formats import codestream as cs, editing, openjph
from jaxguard.staging._formats.codestream import Codestream, MainHeader, Segment, Style
from jaxguard.staging._formats.image import (
    Image,
    ImageInfo,
    Pixels,
    Request,
    codecs,
    describe,
    invalid,
    run_planar_codec,
    unsupported,
)

SIGNATURE = b"\xff\x4f\xff\x51"

_WIDEST_OPENJPEG = 24  # Wider samples do not survive a round trip, so none can be vouched for.


class _Coding(NamedTuple):
    """What follows from a stream's headers, whatever its packets hold."""

    info: ImageInfo
    styles: list[Style]
    least_packets: int
    suits_openjph: bool
    lossless: bool
    suits_gpu: bool


def read(data: bytes, request: Request) -> Image:
    return from_codestream(cs.parse(memoryview(data), request.max_pixels), request)


def from_codestream(stream: Codestream, request: Request) -> Image:
    reduce = request.reduce
    coding = _coding(stream.header, stream.tile_segments(), reduce)
    # A packet takes a byte or more, and the codecs allocate for each that the header promises.
    if coding.least_packets > sum(len(part.packets) for part in stream.parts):
        raise invalid(f"the codestream is too short for its {coding.least_packets} packets")
    info, origin = coding.info, (0, 0)
    if request.region and (part := editing.keep_tiles(stream, request.region, reduce)):
        stream, origin = part
        info = info._replace(shape=stream.header.shape(reduce))
    decode: Callable[[Pixels], None]
    if coding.suits_openjph and coding.lossless and not reduce:
        decode = functools.partial(openjph.decode_lossless, stream)
    elif coding.suits_openjph:
        decode = functools.partial(
            openjph.decode_clamped, stream, coding.styles[0].reversible, reduce
        )
    else:
        decode = _classic_decoder(stream, coding.styles, request)
    return Image(info, decode, origin, stream.to_bytes if coding.suits_gpu else None)


@functools.lru_cache(maxsize=16)
def _coding(header: MainHeader, tile_segments: tuple[Segment, ...], reduce: int) -> _Coding:
    segments = dict.fromkeys(header.segments + tile_segments)
    markers = {marker for marker, _ in segments}
    styles = [
        cs.read_style(marker, body, header.channels)
        for marker, body in segments
        if marker in (cs.COD, cs.COC)
    ]
    levels = min(style.levels for style in styles)
    if reduce > levels or not all(header.shape(reduce)):
        raise unsupported(
            f"the image cannot be halved {reduce} times: it has {levels} wavelet levels",
            "ask for a smaller `reduce`",
        )
    if cs.RGN in markers and any(style.blocks & cs.HT_BLOCKS for style in styles):
        raise unsupported("no codec here decodes HT code-blocks with a region of interest")
    suits_openjph = openjph.can_decode(header, tile_segments, styles[0])
    # Any other encoder may have dropped bit-planes to meet a rate. OpenJPH has no way to.
    lossless = styles[0].reversible and any(map(_names_openjph, segments))
    widest = openjph.WIDEST if suits_openjph else _WIDEST_OPENJPEG
    is_exact_at_any_depth = suits_openjph and lossless and not reduce
    if header.bit_depth > widest and not is_exact_at_any_depth:
        message = f"no codec here decodes these {header.bit_depth}-bit samples exactly"
        raise dtype_refusal(None, message, f"encode at most {widest} bits a sample")
    info = describe(header.shape(reduce), header.bit_depth, "i" if header.signed else "u")
    # PPM and PPT move the packets' headers elsewhere, so that a packet may take no byte at all.
    least_packets = 0
    if markers.isdisjoint({cs.PPM, cs.PPT}):
        least_packets = max(_precincts(header, style) for style in styles)
    suits_gpu = not reduce and _suits_nvjpeg2000(header)
    return _Coding(info, styles, least_packets, suits_openjph, lossless, suits_gpu)


def _names_openjph(segment: Segment) -> bool:
    marker, body = segment
    return marker == cs.COM and body[2:].startswith(b"OpenJPH")


def _precincts(header: MainHeader, style: Style) -> int:
    """At least how many precincts one component has."""
    count = 0
    for level, size in enumerate(reversed(style.precincts)):
        log_height, log_width = divmod(size, 16)
        rows, columns = len(header.rows.samples(level)), len(header.columns.samples(level))
        count += (rows >> log_height) * (columns >> log_width)
    return count


def _suits_nvjpeg2000(header: MainHeader) -> bool:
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
    return lambda out: run_planar_codec(codecs().jpeg2k_decode, stream.to_bytes(), out, **options)


def _check_skipres(header: MainHeader, reduce: int) -> None:
    """Refuse what imagecodecs' own `skipres` cannot do.

    Older releases lack it. Newer ones leave the grid's offset out of the reduced size.
    """
    problem = "a stream with this order of packets and grid of tiles"
    if "skipres" not in inspect.signature(codecs().jpeg2k_decode).parameters:
        raise unsupported(
            f"this imagecodecs cannot reduce or subsample {problem}",
            "upgrade imagecodecs, which needs Python 3.12 or later",
        )
    assumed = tuple(cs.ceil_div(size, 1 << reduce) for size in header.shape()[:2])
    if assumed != header.shape(reduce)[:2]:
        raise unsupported(f"imagecodecs cannot reduce {problem}", "decode it without `reduce`")
