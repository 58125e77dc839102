"""The part of a region that a mask, a factor or an added bias lets through."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxguard._ir.links import Axis
from jaxguard.checks._analyses.dependence import moves, regions
from jaxguard.checks._analyses.dependence.moves import Numbers
from jaxguard.checks._analyses.dependence.patterns import Nature, Pattern
from jaxguard.checks._analyses.dependence.regions import Box, Positions, Reach, Region

Closed: TypeAlias = Callable[[Numbers], Numbers]
"""Says which of a pattern's numbers stop an entry."""

LONGEST_AXIS = 2**22
"""Along a longer axis no positions are told apart."""
# A mask is evaluated on all of a box if that is this small, or only a few lines thick.
_SMALL_GRID, _THIN = 2**12, 4
_MOST_PIECES = 4

_ORDINARY = 0.7  # No sum with a round constant makes it zero.
# The numbers that stand in for what data decides. Any other nature gives NaN, which counts as open
# for what may be read, and as closed for what is surely read.
_FOR_MAY = {Nature.ORDINARY: _ORDINARY, Nature.NOISE: _ORDINARY}
_FOR_SURE = _FOR_MAY | {Nature.TRAINED: _ORDINARY, Nature.CHANCE: 1.0, Nature.CHOICE: 1.0}
AS_WEIGHTS = _FOR_SURE | {Nature.FLOATS: _ORDINARY}
"""The stand-ins for a place where floats that are passed in cannot be a mask."""


def is_zero(numbers: Numbers) -> Numbers:
    """Whether a factor is zero, or too small for float32 to add to 1, as `exp(-50)` is."""
    return np.asarray(np.abs(numbers) < 1e-8)


def sinks(numbers: Numbers) -> Numbers:
    """Whether a bias is one that a softmax turns into a weight of zero."""
    return np.asarray(numbers <= -1e4)


def lifts(numbers: Numbers) -> Numbers:
    """`sinks`, for a bias that is subtracted."""
    return sinks(-numbers)


@functools.cache
def is_not(case: int) -> Closed:
    """The test for where a `where` takes another case than this one."""
    return lambda numbers: np.asarray(numbers != case)


class Gates:
    """Applies patterns to regions, and remembers the results.

    Attributes:
        varying: The axes along which a pattern that was applied varies.
    """

    def __init__(self) -> None:
        self.varying: set[Axis] = set()
        self._known: dict[Hashable, Region] = {}

    def apply(
        self, reach: Reach, pattern: Pattern, closed: Closed, sizes: Mapping[Axis, Any]
    ) -> Reach:
        """What is left of `reach` where the numbers of `pattern` are not `closed`."""
        self.varying |= pattern.mask_axes
        bounds: list[list[Box]] = [[], []]
        for is_sure, region in enumerate(reach):
            for box in region:
                # Boxes that differ only along axes that the pattern ignores share their answer.
                seen = frozenset(side for side in box if side[0] in pattern.axes)
                lengths = tuple(sizes.get(axis) for axis in pattern.axes)
                key = pattern, closed, seen, lengths, is_sure
                if key not in self._known:
                    part = _open_part(seen, pattern, closed, sizes, is_sure=bool(is_sure))
                    self._known[key] = regions.normalised(part, sizes)
                bounds[is_sure] += regions.meet([box], self._known[key])
        return regions.bounded(*bounds)


def _open_part(
    box: Box, pattern: Pattern, closed: Closed, sizes: Mapping[Axis, Any], *, is_sure: bool
) -> list[Box]:
    """The part of `box` that `pattern` leaves open.

    If that is too large or too ragged to list, the answer errs on the safe side: it is too small
    with `is_sure`, and too large without.
    """
    sides = dict(box)
    if any(moves.count(sizes, [axis]) > LONGEST_AXIS for axis in pattern.axes):
        return [] if is_sure else [box]
    axes = {
        axis: np.flatnonzero(regions.flags(sides.get(axis, regions.ALL), sizes[axis]))
        for axis in sorted(pattern.axes, key=regions.axis_order)
    }
    stand_ins = _FOR_MAY
    if is_sure:
        # Floats that do not vary along the axes that tell entries apart can hide none of them.
        stand_ins = AS_WEIGHTS if pattern.float_axes.isdisjoint(sides) else _FOR_SURE

    def pieces(axes: Mapping[Axis, Positions]) -> tuple[Numbers, Iterator[Box]]:
        numbers = pattern.numbers(moves.open_grid(axes), stand_ins)
        is_open = np.where(np.isnan(numbers), not is_sure, ~closed(numbers))
        is_open = np.broadcast_to(is_open, [len(positions) for positions in axes.values()])
        return is_open, regions.cover(is_open, axes)

    lengths = [len(positions) for positions in axes.values()]
    if math.prod(lengths) <= max(_SMALL_GRID, _THIN * max(lengths, default=0)):
        is_open, covering = pieces(axes)
        few = list(itertools.islice(covering, _MOST_PIECES + 1))
        if len(few) <= _MOST_PIECES:
            return few
        if not is_sure:
            return [_shadow(is_open, axes)]
    if not is_sure:
        return [box]
    # A triangle takes a box for each row. Its first and last rows stand for it.
    return list(pieces(_edges(axes, pattern))[1])


def _shadow(is_open: Numbers, axes: Mapping[Axis, Positions]) -> Box:
    """The least box around the open points."""
    points = zip(axes.items(), np.nonzero(is_open), strict=True)
    return frozenset((axis, regions.bits(all_[found])) for (axis, all_), found in points)


def _edges(axes: Mapping[Axis, Positions], pattern: Pattern) -> dict[Axis, Positions]:
    """All of the longest axis along which a mask varies, and the two ends of each other one."""
    longest = max(axes, key=lambda axis: (axis in pattern.mask_axes, len(axes[axis])))
    return {
        axis: positions if axis == longest else np.unique(positions[[0, -1]])
        for axis, positions in axes.items()
    }
