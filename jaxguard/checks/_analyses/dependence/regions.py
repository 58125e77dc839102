"""Sets of an array's entries, as unions of a few boxes.

A box lists the positions that it has along some axes, as the bits of an integer, and has all
positions of every other axis. So its cost does not grow with the axes that it spans, and an
elementwise operation or a broadcast leaves it as it is. Loops and a mesh's axes are axes too.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxguard._ir.links import Axis

Box: TypeAlias = frozenset[tuple[Axis, int]]
Region: TypeAlias = frozenset[Box]
Positions: TypeAlias = NDArray[np.int64]

NOWHERE: Region = frozenset()
EVERYWHERE: Region = frozenset({frozenset()})
ALL = -1
"""The bits of an axis that a box does not list."""

# Past this many boxes, what is sure loses some of them and what is possible grows to one.
_MOST_BOXES = 12


class Reach(NamedTuple):
    """Two bounds on a set of entries: it lies within `may`, and holds all of `sure`."""

    may: Region = NOWHERE
    sure: Region = NOWHERE

    @classmethod
    def exactly(cls, region: Region) -> "Reach":
        return cls(region, region)

    @property
    def doubted(self) -> "Reach":
        """The same outer bound, with nothing sure."""
        return Reach(self.may)


def bits(positions: Positions) -> int:
    """The integer that has a bit set for each of these positions."""
    flags = np.zeros(positions.max(initial=0) + 1, bool)
    flags[positions] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def flags(chosen: int, size: int) -> NDArray[np.bool_]:
    """Whether each position of an axis is among the bits."""
    if chosen == ALL:
        return np.ones(size, bool)
    packed = np.frombuffer(chosen.to_bytes((size + 7) // 8, "little"), np.uint8)
    return np.unpackbits(packed, count=size, bitorder="little").view(bool)


def lowest(chosen: int) -> int:
    """The first of the chosen positions."""
    return (chosen & -chosen).bit_length() - 1


def from_first(chosen: int, size: int) -> int:
    """The bits of all positions from the first chosen one to the end of an axis of this size."""
    return (1 << size) - (1 << lowest(chosen))


def up_to_last(chosen: int) -> int:
    """The bits of all positions from the start of an axis to the last chosen one."""
    return (1 << chosen.bit_length()) - 1


def slab(axis: Axis, chosen: int) -> Region:
    """The region of all entries that have one of the chosen positions along one axis."""
    return frozenset({frozenset({(axis, chosen)})})


def start(region: Region, ignored: Container[Axis] = ()) -> int:
    """How near the region comes to the origin: the least sum of an entry's positions."""
    return min(sum(lowest(chosen) for axis, chosen in box if axis not in ignored) for box in region)


def entry(index: Mapping[Axis, int]) -> Region:
    """The region of the entries that have these positions."""
    return frozenset({frozenset((axis, 1 << position) for axis, position in index.items())})


def meet(first: Iterable[Box], second: Iterable[Box]) -> Region:
    """The intersection of two regions."""
    boxes = set()
    for ours, theirs in itertools.product(first, second):
        axes = dict(ours)
        for axis, chosen in theirs:
            axes[axis] = axes.get(axis, ALL) & chosen
        if all(axes.values()):
            boxes.add(frozenset(axes.items()))
    return frozenset(boxes)


def without(region: Region, removed: Region, sizes: Mapping[Axis, int]) -> Region:
    """The entries of `region` that are not in `removed`."""
    for box in removed:
        if meet(region, [box]):
            # An entry lies outside a box if it does so along any one axis.
            outside = [(axis, ~chosen & ((1 << sizes[axis]) - 1)) for axis, chosen in box]
            region = meet(region, [frozenset({side}) for side in outside])
    return region


def union(reaches: Iterable[Reach]) -> Reach:
    distinct = {reach for reach in reaches if reach.may}
    if len(distinct) == 1:
        return distinct.pop()
    may: list[Box] = []
    sure: list[Box] = []
    for reach in distinct:
        may += reach.may
        sure += reach.sure
    return bounded(may, sure)


def bounded(may: Iterable[Box], sure: Iterable[Box]) -> Reach:
    """These bounds in their shortest form, loosened if they have too many boxes."""
    outer, inner = _merged(may), _merged(sure)
    if len(outer) > _MOST_BOXES:
        outer = [hull(outer)]
    # A leak runs towards the start of an axis, so the boxes nearest to it are the ones to keep.
    if len(inner) > _MOST_BOXES:
        inner = sorted(inner, key=_rank)[:_MOST_BOXES]
    return Reach(frozenset(outer), frozenset(inner))


def hull(boxes: Sequence[Box]) -> Box:
    """The least box around them all."""
    sides = [dict(box) for box in boxes]
    shared = set(sides[0]).intersection(*sides)
    return frozenset(
        (axis, functools.reduce(operator.or_, (side[axis] for side in sides))) for axis in shared
    )


def normalised(region: Iterable[Box], sizes: Mapping[Axis, int]) -> Region:
    """The same entries, with no axis listed that a box spans."""
    return frozenset(
        frozenset((axis, chosen) for axis, chosen in box if chosen.bit_count() != sizes[axis])
        for box in region
    )


def cover(chosen: NDArray[np.bool_], axes: Mapping[Axis, Positions]) -> Iterator[Box]:
    """Boxes that hold just the chosen points of a grid, which has these positions on each axis."""
    if not chosen.any():
        return
    if chosen.all():
        yield frozenset((axis, bits(positions)) for axis, positions in axes.items())
        return
    names = list(axes)
    if len(names) == 1:
        yield frozenset({(names[0], bits(axes[names[0]][chosen]))})
        return

    # Slices along the shortest axis that are alike share their boxes.
    shortest = int(np.argmin(chosen.shape))
    slices = np.moveaxis(chosen, shortest, 0)
    alike = collections.defaultdict(list)
    for place, each in enumerate(slices):
        alike[each.tobytes()].append(place)
    axis = names[shortest]
    others = {name: axes[name] for name in names if name != axis}
    for places in alike.values():
        side = axis, bits(axes[axis][places])
        yield from (box | {side} for box in cover(slices[places[0]], others))


def _merged(boxes: Iterable[Box]) -> list[Box]:
    """Join boxes that differ along one axis alone, and drop those that lie within another."""
    distinct = set(boxes)
    if len(distinct) < 2:
        return list(distinct)
    for axis in sorted({axis for box in distinct for axis, _ in box}, key=axis_order):
        along: dict[Box, int] = collections.defaultdict(int)
        for box in distinct:
            chosen = dict(box).get(axis, ALL)
            along[box - {(axis, chosen)}] |= chosen
        distinct = set()
        for rest, chosen in along.items():
            distinct.add(rest if chosen == ALL else rest | {(axis, chosen)})
    return [box for box in distinct if not any(_is_within(box, other) for other in distinct)]


def _is_within(inner: Box, outer: Box) -> bool:
    if inner is outer:
        return False
    sides = dict(inner)
    return all(not sides.get(axis, ALL) & ~chosen for axis, chosen in outer)


def _rank(box: Box) -> tuple[int, list[tuple[str, int]]]:
    """An order that is the same in every process, with the boxes that start earliest first."""
    return start(frozenset({box})), sorted((axis_order(axis), chosen) for axis, chosen in box)


def axis_order(axis: Axis) -> str:
    # A loop goes by its scope, which has no name of its own.
    return str(getattr(axis, "end", axis))
