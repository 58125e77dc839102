"""Edits of a codestream's headers that make a codec decode less. No coded byte changes."""

from jaxguard.staging._formats import codestream as cs
from jaxguard.staging._formats.codestream import Codestream, GridAxis, Style, ceil_div
from jaxguard.staging._formats.image import Region


def keep_tiles(
    stream: Codestream, region: Region, reduce: int
) -> tuple[Codestream, tuple[int, int]] | None:
    """Only the tiles that `region` touches, and where they start. Tiles are coded one by one."""
    header = stream.header
    wanted_rows = header.rows.samples(reduce)[region[0]]
    wanted_columns = header.columns.samples(reduce)[region[1]]
    if not wanted_rows or not wanted_columns:
        return None
    # With PPM, the main header holds the packet headers of all tiles together.
    if any(marker == cs.PPM for marker, _ in header.segments):
        return None
    rows, kept_rows, top = _touched(header.rows, wanted_rows, reduce)
    columns, kept_columns, left = _touched(header.columns, wanted_columns, reduce)
    tiles = (row * header.columns.tiles + column for row in kept_rows for column in kept_columns)
    numbers = {tile: number for number, tile in enumerate(tiles)}
    kept = (part for part in stream.parts if part.tile in numbers)
    parts = [part._replace(tile=numbers[part.tile]) for part in kept]
    return Codestream(header._replace(rows=rows, columns=columns), parts), (top, left)


def _touched(axis: GridAxis, samples: range, reduce: int) -> tuple[GridAxis, range, int]:
    """The axis cut to the tiles of `samples`, their numbers, and how many samples come before."""
    stride = axis.step << reduce
    first = (samples[0] * stride - axis.tile_start) // axis.tile_size
    last = (samples[-1] * stride - axis.tile_start) // axis.tile_size
    start = axis.tile_start + first * axis.tile_size
    stop = axis.tile_start + (last + 1) * axis.tile_size
    kept = axis._replace(start=max(start, axis.start), stop=min(stop, axis.stop), tile_start=start)
    return kept, range(first, last + 1), kept.samples(reduce).start - axis.samples(reduce).start


def on_own_grid(stream: Codestream, styles: list[Style], reduce: int) -> Codestream | None:
    """The same samples as a stream with no subsampling and `reduce` fewer levels, if there is one.

    The packets of the dropped levels stay behind the others, where the codec never gets to them.
    """
    header = stream.header
    markers = {marker for marker, _ in header.segments + stream.tile_segments()}
    # Orders by position visit precincts by their place on the grid, which rounding can change.
    by_position = cs.POC in markers or any(style.progression >= cs.RPCL for style in styles)
    rows, columns = (_shrunk(axis, reduce, by_position) for axis in (header.rows, header.columns))
    if rows is None or columns is None:
        return None
    if reduce and not _levels_come_last(stream, styles, markers):
        return None
    segments = tuple(_fewer_levels(*each, header.channels, reduce) for each in header.segments)
    return stream._replace(header=header._replace(rows=rows, columns=columns, segments=segments))


def _levels_come_last(stream: Codestream, styles: list[Style], markers: set[int]) -> bool:
    """Whether, in every tile, the packets of the finest levels follow all the others."""
    if not markers.isdisjoint({cs.POC, cs.PPM}):
        return False
    if any(marker in (cs.COD, cs.COC) for marker, _ in stream.tile_segments()):
        return False  # Only the main header's coding styles are edited.
    return all(map(_is_ordered_by_level, styles))


def _is_ordered_by_level(style: Style) -> bool:
    if style.progression == cs.LRCP:  # Each layer goes through all the levels.
        return style.layers == 1
    return style.progression in (cs.RLCP, cs.RPCL)


def _shrunk(axis: GridAxis, reduce: int, by_position: bool) -> GridAxis | None:
    """The axis with one grid point for each reduced sample, if its tiles keep their samples."""
    stride, samples = axis.step << reduce, axis.samples(reduce)
    if by_position and (axis.start % stride or axis.tile_start % stride):
        return None
    if axis.tiles == 1:
        return GridAxis(samples.start, samples.stop, samples.start, len(samples), 1)
    if axis.tile_size % stride:
        return None
    tile_start, tile_size = ceil_div(axis.tile_start, stride), axis.tile_size // stride
    shrunk = GridAxis(samples.start, samples.stop, tile_start, tile_size, 1)
    no_tile_vanishes = samples.start < tile_start + tile_size and shrunk.tiles == axis.tiles
    return shrunk if no_tile_vanishes else None


def _fewer_levels(marker: int, body: bytes, channels: int, reduce: int) -> cs.Segment:
    if marker not in (cs.COD, cs.COC):
        return marker, body
    offset = cs.style_offset(marker, channels)
    levels = body[offset] - reduce
    # Four parameters follow the levels, and then perhaps a precinct size for each resolution.
    return marker, body[:offset] + bytes([levels]) + body[offset + 1 : offset + 6 + levels]
