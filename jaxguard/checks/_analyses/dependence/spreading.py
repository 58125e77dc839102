"""How a region passes along one operand of one operation, by the links between their axes."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxguard._ir import links as ir
from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.dependence import gates, moves, regions
from jaxguard.checks._analyses.dependence.moves import Grid, Link, Moves, Numbers
from jaxguard.checks._analyses.dependence.patterns import Nature, Pattern
from jaxguard.checks._analyses.dependence.regions import (
    ALL,
    EVERYWHERE,
    NOWHERE,
    Box,
    Reach,
    Region,
)

# A kernel with more taps than this is not looked at tap by tap.
_MOST_TAPS = 256
_MOST_PIECES = 32


class _UnsureError(Exception):
    """A link can take these positions anywhere along its targets."""


class Spreader:
    """Carries regions from the operands of `value` to it.

    Args:
        value: The result.
        patterns: Those of its operands that are indices.
    """

    def __init__(self, value: Value, patterns: Mapping[int, Pattern]) -> None:
        self.moves = Moves(value)
        self._patterns = patterns

    def spread(self, operand: int, reach: Reach, links: Sequence[Link] | None = None) -> Reach:
        """The entries of the result that read the entries `reach` of an operand."""
        if links is None:
            links = self.moves.of(operand)
        images = {box: self._image(box, links) for box in reach.may | reach.sure}
        may = [piece for box in reach.may for piece in images[box].may]
        return regions.bounded(may, [piece for box in reach.sure for piece in images[box].sure])

    def _image(self, box: Box, links: Sequence[Link]) -> Reach:
        sides = dict(box)
        linked = {source for link in links for source in moves.sources(link)}
        # A loop or a mesh axis that no link names is kept, unless the result has left it behind.
        kept = self.moves.sizes.keys() - linked
        image: Region = frozenset({frozenset(side for side in box if side[0] in kept)})
        is_sure = True
        for link in links:
            try:
                image = regions.meet(image, self._along(link, sides))
            except (_UnsureError, moves.UnknownPositionsError):
                is_sure = False
        image = regions.normalised(image, self.moves.sizes)
        return Reach(image, image if is_sure else NOWHERE)

    def _along(self, link: Link, sides: Mapping[Axis, int]) -> Region:
        """The positions along the targets of one link that read a box with these `sides`."""
        if isinstance(link, ir.Reduced):
            return EVERYWHERE
        spans_sources = sides.keys().isdisjoint(moves.sources(link))
        if spans_sources and not self._leaves_gaps(link):
            return EVERYWHERE
        if isinstance(link, ir.Kept):
            return regions.slab(link.target, sides[link.source])
        if isinstance(link, ir.Prefixed):  # As in a `cumsum`.
            chosen, size = sides[link.source], self.moves.sizes[link.target]
            if link.reverse:
                return regions.slab(link.target, regions.up_to_last(chosen))
            return regions.slab(link.target, regions.from_first(chosen, size))
        if isinstance(link, ir.Mixed):
            raise _UnsureError
        return self._by_positions(link, sides)

    def _leaves_gaps(self, link: Link) -> bool:
        """Whether some positions of the target may come from none of the source."""
        if isinstance(link, ir.Indexed | ir.Mixed):
            return self.moves.value.op in ops.WRITES
        if isinstance(link, ir.Shifted):
            return self.moves.value.op not in ("slice", "split", "rev", "tile", "unstack")
        return isinstance(link, ir.Windowed)

    def _by_positions(self, link: Link, sides: Mapping[Axis, int]) -> Region:
        """`_along` for any link, by asking of each position of the targets what it reads."""
        varying = set(moves.targets(link)) - {None}
        if isinstance(link, ir.Indexed):
            varying |= self._index_axes(link)
        names = sorted(varying, key=regions.axis_order)
        source_sizes = self.moves.source_sizes[link.operand]
        entries = moves.count(self.moves.sizes, names)
        if max(entries, moves.count(source_sizes, moves.sources(link))) > gates.LONGEST_AXIS:
            raise _UnsureError

        axes = {axis: np.arange(self.moves.sizes[axis]) for axis in names}
        grid = moves.open_grid(axes)
        reads = np.zeros([len(positions) for positions in axes.values()], bool)
        for tap in _taps(link, entries):
            is_read = np.ones((), bool)
            for axis, positions in self.moves.along(tap, grid, self._lookup).items():
                # The flag at the end is the one that a missing position gets.
                chosen = regions.flags(sides.get(axis, ALL), source_sizes[axis])
                is_read = is_read & np.append(chosen, False)[positions]
            reads |= is_read
        pieces = frozenset(itertools.islice(regions.cover(reads, axes), _MOST_PIECES + 1))
        if len(pieces) > _MOST_PIECES:
            raise _UnsureError
        return pieces

    def _index_axes(self, link: ir.Indexed) -> frozenset[Axis]:
        """The axes of the result along which the index of this link varies."""
        index = self._patterns[link.by]
        if link.column is not None and index.value and moves.joins_columns(index.value):
            index = index.operands[link.column]
        if index.nature not in (Nature.FIXED, Nature.MIXED):
            raise _UnsureError
        return self.moves.carried(link.by, index.axes)

    def _lookup(self, operand: int, at: Grid) -> Numbers:
        return self._patterns[operand].numbers(at, {})

    def contract(self, operand: int, reach: Reach, other: Pattern, gate: gates.Gates) -> Reach:
        """`spread` for a matmul whose other operand has zeros in it."""
        partner = 1 - operand
        contracted, batched = self.moves.value.params["dimension_numbers"]
        ours = [*contracted[operand], *batched[operand]]
        shared = dict(zip(ours, [*contracted[partner], *batched[partner]], strict=True))
        sizes = self.moves.source_sizes[partner]

        def through(box: Box, *, is_sure: bool) -> Region:
            # The entries of the partner that meet the box, less those that are zero.
            met = frozenset(
                (shared.get(axis, axis), chosen)
                for axis, chosen in box
                if axis in shared or not ir.is_array_axis(axis)
            )
            live = gate.apply(Reach.exactly(frozenset({met})), other, gates.is_zero, sizes)
            own = self.spread(operand, Reach.exactly(frozenset({box})))
            return regions.meet(own[is_sure], self.spread(partner, live)[is_sure])

        may = [piece for box in reach.may for piece in through(box, is_sure=False)]
        sure = [piece for box in reach.sure for piece in through(box, is_sure=True)]
        return regions.bounded(may, sure)

    def convolve(self, reach: Reach, kernel: Pattern) -> Reach:
        """`spread` for the image of a convolution whose kernel is masked, as a PixelCNN's is."""
        value = self.moves.value
        image_axes, (outputs, inputs, *spatial), _ = value.params["dimension_numbers"]
        shape, links = value.inputs[1].shape, self.moves.of(0)
        taps = [axis for axis in spatial if axis in kernel.axes]
        count = ops.size([shape[axis] for axis in taps])
        if count > _MOST_TAPS or shape[outputs] * shape[inputs] > gates.LONGEST_AXIS:
            return self.spread(0, reach).doubted

        channels = moves.open_grid({axis: np.arange(shape[axis]) for axis in (outputs, inputs)})
        # If the mask tells channels apart, so must the region.
        spans_channels = all(image_axes[1] not in dict(box) for box in reach.sure)
        parts = []
        for tap in itertools.product(*(range(shape[axis]) for axis in taps)):
            at = dict(zip(taps, map(np.asarray, tap), strict=True))
            weights = np.atleast_2d(kernel.numbers({**channels, **at}, gates.AS_WEIGHTS))
            is_live = ~gates.is_zero(weights)
            if not is_live.any():
                continue
            chosen = {image_axes[2 + spatial.index(axis)]: int(at[axis]) for axis in taps}
            part = self.spread(0, reach, [_at_tap(link, chosen) for link in links])
            is_known = is_live & ~np.isnan(weights)
            # It is sure only if every output channel has a weight on a channel that reads.
            feeds_all = is_known.any(axis=1).all() if spans_channels else is_known.all()
            parts.append(part if feeds_all else part.doubted)
        return regions.union(parts)


def _taps(link: Link, entries: float) -> Iterator[Link]:
    """One link for each tap of a window. Any other link is its own only tap."""
    if not isinstance(link, ir.Windowed):
        yield link
        return
    if not isinstance(link.width, int) or link.width * entries > 16 * gates.LONGEST_AXIS:
        raise _UnsureError
    for tap in range(link.width):
        yield _at_tap(link, {link.source: tap})


def _at_tap(link: Link, taps: Mapping[Axis, int]) -> Link:
    """The link of one tap of a window."""
    if not isinstance(link, ir.Windowed) or link.source not in taps:
        return link
    return dataclasses.replace(link, width=1, start=link.start + taps[link.source] * link.spacing)
