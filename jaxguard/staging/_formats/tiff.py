"""TIFF and BigTIFF: pages, each perhaps followed by its overviews and masks.

tifffile knows more dialects, but its Python takes several times as long over a small file, and
threads cannot share that work. The tests use it to write files that this must read.
"""

import functools
import math
import re
import struct
from typing import NamedTuple

import numpy as np

from jaxguard.staging._faults import dtype_refusal
from jaxguard.staging._formats import exif
from jaxguard.staging._formats.image import (
    Image,
    Pixels,
    Request,
    check_extent,
    codecs,
    describe,
    invalid,
    run_codec,
    unsupported,
    with_palette,
)

SIGNATURES = (b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+")

_SUBFILE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 254, 256, 257, 258, 259, 262
_STRIPS, _ORIENTATION, _SAMPLES, _STRIP_BYTES, _PLANAR, _COLORMAP = 273, 274, 277, 279, 284, 320
_TILE_WIDTH, _TILE_HEIGHT, _TILES, _TILE_BYTES, _FORMAT = 322, 323, 324, 325, 339
_SUBSAMPLING, _SLICES, _TILE_SLICES = 530, 32997, 32998
_DESCRIPTION, _EXTRA_SAMPLES, _STK_PLANES = 270, 338, 33629
_OPACITIES = (1, 2)  # Premultiplied and plain.

_GRAY, _RGB, _PALETTE, _CMYK, _YCBCR = 1, 2, 3, 5, 6
_COLOR_SPACES = {0: "inverted_gray", _GRAY: "gray", _RGB: "rgb", _CMYK: "cmyk", _YCBCR: "ycbcr"}
_JPEG = 7
# None, CCITT, LZW, JPEG, Deflate, PackBits, Deflate's old code, LERC, LZMA, Zstandard and WebP.
_COMPRESSIONS = frozenset({1, 2, 3, 4, 5, _JPEG, 8, 32773, 32946, 34887, 34925, 50000, 50001})
_OVERVIEW_OR_MASK = 0b101
_INTEGER_FIELDS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_DEPTHS = {"u": (*range(1, 33), 64), "i": (8, 16, 32, 64), "f": (16, 32, 64)}
_KINDS = {1: "u", 2: "i", 3: "f"}


class _Syntax(NamedTuple):
    """How a file's directories are stored. `word` is an offset, or a value that fits in one.

    Most tags hold one integer inside their entry, and `singles` has its layout by field type.
    """

    order: str
    counter: struct.Struct
    entry: struct.Struct
    word: struct.Struct
    singles: dict[int, struct.Struct]


class _Directory(NamedTuple):
    """One page's tags, each as the layout and the position of its values.

    Those that hold no integers are in `other_tags`, as their count and offset.
    """

    data: bytes
    tags: dict[int, tuple[struct.Struct, int]]
    other_tags: dict[int, tuple[int, int]]
    following: int

    def all(self, tag: int, *default: int) -> tuple[int, ...]:
        found = self.tags.get(tag)
        return found[0].unpack_from(self.data, found[1]) if found else default

    def one(self, tag: int, default: int) -> int:
        found = self.tags.get(tag)
        return found[0].unpack_from(self.data, found[1])[0] if found else default


def read(data: bytes, request: Request) -> Image:
    index, page = _chosen_page(data, request.page)
    shape = page.one(_HEIGHT, 0), page.one(_WIDTH, 0), page.one(_SAMPLES, 1)
    check_extent(*shape, request.max_pixels)
    if _TILE_HEIGHT in page.tags or _TILE_WIDTH in page.tags:
        tile = page.one(_TILE_HEIGHT, 1), page.one(_TILE_WIDTH, 1)
        check_extent(*tile, shape[2], request.max_pixels)
    depth, kind = _sample_type(page)
    compression, photometric = page.one(_COMPRESSION, 1), page.one(_PHOTOMETRIC, _GRAY)
    if compression not in _COMPRESSIONS:
        raise unsupported(f"TIFF compression {compression} is not known here")
    _check_pieces(page, b"\xff\xd9" if compression == _JPEG else b"")
    if compression == _JPEG:
        return _jpeg_image(page, index, shape, depth, photometric)
    if photometric not in (*_COLOR_SPACES, _PALETTE):
        raise unsupported(f"TIFF photometric interpretation {photometric} is not known here")
    if photometric == _YCBCR and page.all(_SUBSAMPLING, 2, 2) != (1, 1):
        raise unsupported("one array cannot hold subsampled chroma")
    info = describe(shape, depth, kind, _COLOR_SPACES.get(photometric))
    image = Image(info, functools.partial(_decode, page, index, photometric))
    if _EXTRA_SAMPLES in page.tags:
        alphas = sum(role in _OPACITIES for role in page.all(_EXTRA_SAMPLES))
        image = image._replace(alpha_channels=alphas)
    if photometric == _PALETTE:
        image = _expand_palette(image, page)
    if (orientation := page.one(_ORIENTATION, exif.UPRIGHT)) != exif.UPRIGHT:
        image = image._replace(orientation=exif.valid(orientation))
    return image


def _pages(data: bytes, most: int) -> list[tuple[int, _Directory]]:
    """The first full images, each with its place among all directories."""
    syntax = _syntax(data[:4])
    (position,) = syntax.word.unpack_from(data, syntax.word.size)
    seen: set[int] = set()
    pages: list[tuple[int, _Directory]] = []
    entries = 0
    while position and position not in seen and len(pages) < most:
        directory = _read_directory(data, position, syntax)
        entries += syntax.counter.unpack_from(data, position)[0]
        if entries * syntax.entry.size > len(data):  # Or the time would grow with the square.
            raise invalid("the file's directories overlap")
        is_first = not seen
        if is_first or not directory.one(_SUBFILE, 0) & _OVERVIEW_OR_MASK:
            pages.append((len(seen), directory))
        seen.add(position)
        position = directory.following
    return pages


def _chosen_page(data: bytes, number: int | None) -> tuple[int, _Directory]:
    # Where no page is asked for, a second one is looked for, to refuse a stack.
    needed = 2 if number is None else number + 1
    pages = _pages(data, needed)
    if not pages:
        raise invalid("the file has no directory")
    if number is None and len(pages) > 1:
        raise unsupported("the file has several pages, not one image", "choose one with `page`")
    if len(pages) == 1 and number != 0 and (frames := _stacked_frames(pages[0][1])) > 1:
        raise unsupported(
            f"the file is a stack of {frames} frames behind one directory",
            "read it with tifffile and `stage` the pixels; `page=0` gives the first frame",
        )
    if number is not None and len(pages) < needed:
        raise unsupported(f"there is no page {number}: the file has {len(pages)}", "count from 0")
    index, page = pages[-1]
    has_slices = _SLICES in page.tags or _TILE_SLICES in page.tags
    if has_slices and max(page.one(_SLICES, 1), page.one(_TILE_SLICES, 1)) > 1:
        raise unsupported("the file holds a volume, not one image")
    return index, page


def _stacked_frames(page: _Directory) -> int:
    """ImageJ, tifffile and MetaMorph can store further frames without directories of their own."""
    if _STK_PLANES in page.other_tags:
        return page.other_tags[_STK_PLANES][0]
    if _DESCRIPTION not in page.other_tags:
        return 1
    length, start = page.other_tags[_DESCRIPTION]
    text = page.data[start : start + length]
    if text.startswith((b"ImageJ=", b"SCIFIO=")):
        images = re.search(rb"\nimages=(\d{1,18})", text)
        return int(images[1]) if images else 1
    if b'"truncated": true' in text and (shape := re.search(rb'"shape": \[([\d, ]{1,200})]', text)):
        samples = page.one(_HEIGHT, 1) * page.one(_WIDTH, 1) * page.one(_SAMPLES, 1)
        return math.prod(map(int, re.findall(rb"\d+", shape[1]))) // max(samples, 1)
    return 1


@functools.cache
def _syntax(signature: bytes) -> _Syntax:
    order = "<" if signature.startswith(b"II") else ">"
    layouts = ("Q", "HHQQ", "Q") if b"+" in signature else ("H", "HHII", "I")
    counter, entry, word = (struct.Struct(order + layout) for layout in layouts)
    singles = {field: _values(order, field, 1) for field in _INTEGER_FIELDS}
    fitting = {field: layout for field, layout in singles.items() if layout.size <= word.size}
    return _Syntax(order, counter, entry, word, fitting)


@functools.lru_cache(maxsize=256)
def _values(order: str, field: int, count: int) -> struct.Struct:
    return struct.Struct(f"{order}{count}{_INTEGER_FIELDS[field]}")


def _read_directory(data: bytes, position: int, syntax: _Syntax) -> _Directory:
    order, counter, entry, word, singles = syntax
    start, step, word_size = position + counter.size, entry.size, word.size
    entries = counter.unpack_from(data, position)[0] if start < len(data) else 0
    stop = start + step * entries
    if stop + word_size > len(data):
        raise invalid("the file is cut short before the end of a directory")
    tags: dict[int, tuple[struct.Struct, int]] = {}
    other_tags: dict[int, tuple[int, int]] = {}
    inline = start - word_size  # An entry's last word holds its values, if they fit.
    for tag, field, count, offset in entry.iter_unpack(data[start:stop]):
        inline += step
        if count == 1 and field in singles and tag not in tags:
            tags[tag] = singles[field], inline
        elif count and field in _INTEGER_FIELDS and tag not in tags:
            layout = _values(order, field, count)
            if layout.size <= word_size:
                tags[tag] = layout, inline
            elif offset + layout.size <= len(data):
                tags[tag] = layout, offset
            else:
                raise invalid(f"the file is cut short before the values of tag {tag}")
        else:
            other_tags[tag] = count, offset
    return _Directory(data, tags, other_tags, word.unpack_from(data, stop)[0])


def _sample_type(page: _Directory) -> tuple[int, str]:
    depths, formats = page.all(_BITS, 1), page.all(_FORMAT, 1)
    if depths.count(depths[0]) < len(depths) or formats.count(formats[0]) < len(formats):
        raise unsupported(f"one array cannot hold mixed samples, of {depths[:8]} bits")
    depth, kind = depths[0], _KINDS.get(formats[0], "")
    if depth not in _DEPTHS.get(kind, ()):
        message = f"no codec here decodes {depth}-bit samples of TIFF format {formats[0]}"
        raise dtype_refusal(None, message, "store them as 8, 16 or 32-bit integers or floats")
    return depth, kind


def _check_pieces(page: _Directory, ending: bytes) -> None:
    """Check that each strip or tile lies within the file, and has that `ending`."""
    offsets = page.all(_TILES if _TILES in page.tags else _STRIPS)
    sizes = page.all(_TILE_BYTES if _TILE_BYTES in page.tags else _STRIP_BYTES)
    if not offsets or len(offsets) != len(sizes):
        raise invalid("the directory does not say where each strip or tile lies")
    for offset, size in zip(offsets, sizes, strict=True):
        if offset + size > len(page.data) or not page.data.endswith(ending, offset, offset + size):
            raise invalid("a strip or tile is cut short")


def _decode(page: _Directory, index: int, photometric: int, out: Pixels) -> None:
    data = page.data
    if photometric in (_CMYK, _YCBCR):
        # The codec would turn these into 8-bit RGB. Marked as grey, their samples come as stored.
        layout, position = page.tags[_PHOTOMETRIC]
        value = struct.pack(layout.format[0] + layout.format[-1], _GRAY)
        data = data[:position] + value + data[position + len(value) :]
    planar = page.one(_PLANAR, 1) == 2
    run_codec(codecs().tiff_decode, data, out.transpose(2, 0, 1) if planar else out, index=index)


def _jpeg_image(
    page: _Directory, index: int, shape: tuple[int, int, int], depth: int, photometric: int
) -> Image:
    """The codec decodes these only to 8-bit RGBA, turned upright."""
    plain = (photometric, shape[2]) in ((_GRAY, 1), (_RGB, 3), (_YCBCR, 3))
    if not plain or depth != 8 or page.one(_ORIENTATION, 1) != 1:
        raise unsupported("JPEG in TIFF is decoded only as upright 8-bit grey or RGB")

    def without_alpha(data: bytes, out: Pixels) -> Pixels:
        rgba: Pixels = np.atleast_3d(codecs().tiff_decode(data, index=index, asrgb=True))
        return rgba[..., : out.shape[2]]

    return Image(describe(shape, depth), functools.partial(run_codec, without_alpha, page.data))


def _expand_palette(image: Image, page: _Directory) -> Image:
    colors = page.all(_COLORMAP)
    height, width, channels = image.info.shape
    indices_only = channels == 1 and image.info.dtype.kind == "u"
    if not indices_only or len(colors) != 3 << image.info.bit_depth or max(colors) > 0xFFFF:
        raise invalid("the palette does not fit the samples")
    table = np.array(colors, np.uint16).reshape(3, -1).T.copy()
    return with_palette(image, table, describe((height, width, 3), 16))
