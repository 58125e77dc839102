"""Which position of an operand each position of a result comes from, many positions at once."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxguard._ir import links as ir, primitives
from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Result, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops

Numbers: TypeAlias = NDArray[Any]
Grid: TypeAlias = Mapping[Axis, Numbers]
"""The positions along some axes, as arrays that broadcast together. The other axes are at 0."""
Link: TypeAlias = ir.Move | ir.Regrouped
Lookup: TypeAlias = Callable[[int, Grid], Numbers]
"""Gives the numbers of an operand at some positions, with NaN for those that data decides."""

MISSING = -1
"""The position of what comes from elsewhere, such as padding."""
ENTRYWISE = (ops.ELEMENTWISE | {"merge"}) - {"carry", "exit", "shard", "unshard"}
MOVES = primitives.of_kind(Kind.LAYOUT) | {"scan_in", "scan_out", "shard", "unshard"}
MOVES |= {"gather", "dynamic_slice", "scatter", "dynamic_update_slice"}
"""Each entry of their result is one entry of one operand."""
_ORIGIN = np.zeros((), int)


class UnknownPositionsError(Exception):
    """Data decides which positions are read."""


def axis_sizes(value: Value) -> dict[Axis, Any]:
    """The size of each of its axes, and of the meshes and loops around it."""
    loops = {loop: loop.trips for loop in value.scope.loops}
    return {None: 1, **dict(enumerate(value.shape)), **value.scope.mesh_axes, **loops}


def open_grid(positions: Mapping[Axis, Numbers]) -> Grid:
    """All combinations of these positions."""
    return dict(zip(positions, np.ix_(*positions.values()), strict=True))


def sources(link: Link) -> tuple[Axis, ...]:
    return link.sources if isinstance(link, ir.Regrouped) else (link.source,)


def targets(link: Link) -> tuple[Axis, ...]:
    return link.targets if isinstance(link, ir.Regrouped) else (link.target,)


def moved_operands(value: Value) -> Sequence[int]:
    """The operands whose entries the result holds. The others are indices or padding."""
    if value.op in ops.JOINS:
        return range(len(value.inputs))
    if value.op in ops.WRITES:
        return (0, 2) if value.op in ops.SCATTERS else (0, 1)
    return (0,)


def joins_columns(value: Value) -> bool:
    """Whether it puts single columns side by side, as is done with the indices of a gather."""
    return value.op == "concatenate" and all(part.shape[-1] == 1 for part in value.inputs)


def signature(value: Value) -> Hashable:
    """A key that is equal for two values that are computed in the same way from their operands."""
    key = [value.op, value.shape, value.dtype, *value.params.values()]
    key += [operand.shape for operand in value.inputs]
    if type(value) is Result:  # Those of a split differ in nothing but their place.
        key.append(value.operation.results.index(value))
    if value.scope.mesh_axes:
        key += value.scope.mesh_axes.items()
    return tuple(key)


class Moves:
    """The links of one value, by operand."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.sizes = axis_sizes(value)
        self._links = [link for link in value.links() if not isinstance(link, ir.New)]
        if value.op in ops.SCATTERS:
            self._links = _scatter_links(value, self._links)

    def of(self, operand: int) -> list[Link]:
        return [link for link in self._links if link.operand == operand]

    @functools.cached_property
    def source_sizes(self) -> list[dict[Axis, Any]]:
        return [self.sizes | axis_sizes(operand) for operand in self.value.inputs]

    def carried(self, operand: int, axes: frozenset[Axis]) -> frozenset[Axis]:
        """The axes of the result that these axes of an operand become."""
        links = self.of(operand)
        linked = {source for link in links for source in sources(link)}
        # A loop or a mesh axis that no link names is kept.
        reached = {axis for axis in axes - linked if not ir.is_array_axis(axis)}
        for link in links:
            if not axes.isdisjoint(sources(link)):
                reached.update(targets(link))
        return frozenset(axis for axis in reached if self.sizes.get(axis, 1) != 1)

    def carried_from(self, axes: Sequence[frozenset[Axis]]) -> frozenset[Axis]:
        """`carried`, given some axes of each operand."""
        return frozenset[Axis]().union(*(self.carried(*each) for each in enumerate(axes)))

    def back(self, operand: int, at: Grid, lookup: Lookup) -> tuple[Grid, Numbers]:
        """For the positions `at` of the result, those of an operand that they come from.

        The flags that come with them are false where the entry comes from elsewhere.
        """
        found = {axis: place for axis, place in at.items() if not ir.is_array_axis(axis)}
        exists = np.ones((), bool)
        for link in self.of(operand):
            for axis, positions in self.along(link, at, lookup).items():
                exists = exists & (positions != MISSING)
                found[axis] = np.maximum(positions, 0)
        return found, exists

    def along(self, link: Link, at: Grid, lookup: Lookup) -> Grid:
        """The positions along the sources of one link."""
        sizes = self.source_sizes[link.operand]
        if isinstance(link, ir.Regrouped):
            places = [at.get(axis, _ORIGIN) for axis in link.targets]
            flat = np.ravel_multi_index(places, [self.sizes[axis] for axis in link.targets])
            parts = np.unravel_index(flat, [sizes[axis] for axis in link.sources])
            return dict(zip(link.sources, parts, strict=True))

        place, size = at.get(link.target, _ORIGIN), sizes[link.source]
        if isinstance(link, ir.Shifted | ir.Windowed):
            place = link.start + place * link.step
            if isinstance(link, ir.Shifted) and link.wraps:
                place = place % size
            place = np.where(place % link.dilation, MISSING, place // link.dilation)
        elif isinstance(link, ir.Indexed):
            place = self._indexed(link, place, at, lookup)
        elif not isinstance(link, ir.Kept):
            return {}
        return {link.source: np.where((place >= 0) & (place < size), place, MISSING)}

    def _indexed(self, link: ir.Indexed, place: Numbers, at: Grid, lookup: Lookup) -> Numbers:
        """The positions that a lookup reads, or a write takes from its update, along one axis."""
        indices = dict(self.back(link.by, at, lookup)[0])
        if link.column is not None:
            indices[len(self.value.inputs[link.by].shape) - 1] = np.asarray(link.column)
        start = lookup(link.by, indices)
        if np.isnan(start).any():
            raise UnknownPositionsError
        start = start.astype(int)

        source, target = self.source_sizes[link.operand][link.source], self.sizes[link.target]
        clamped = np.clip(start, 0, abs(source - target))
        # A gather or a scatter may drop an index that is out of bounds, where the others clamp it.
        if self.value.op in ("gather", *ops.SCATTERS) and (clamped != start).any():
            raise UnknownPositionsError
        return np.asarray(place - clamped if self.value.op in ops.WRITES else place + clamped)


def _scatter_links(scatter: Value, links: Sequence[Link]) -> list[Link]:
    """The links of a scatter. One write places a window, while several can land anywhere."""
    if ops.size(scatter.inputs[1].shape[:-1]) > 1:
        return list(map(_landing_anywhere, links))
    numbers = scatter.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    kept = []
    for link in links:
        is_of_window = link.operand == 2 and sources(link)[0] in numbers.update_window_dims
        if link.operand == 0 or is_of_window:
            kept.append(link)
    # Along an axis that the update lacks, as in `x.at[i].set(row)`, it fills one position.
    for axis in numbers.inserted_window_dims:
        if axis in indexed:
            kept.append(ir.Indexed(2, None, axis, by=1, column=indexed.index(axis)))
    return kept


def _landing_anywhere(link: Link) -> Link:
    if isinstance(link, ir.Indexed):
        return ir.Mixed(link.operand, link.source, link.target)
    return link


def count(sizes: Mapping[Axis, Any], axes: Sequence[Axis]) -> float:
    """The number of entries along these axes. It is infinite if a size is not known."""
    lengths = [sizes.get(axis) for axis in axes]
    return math.prod(length if isinstance(length, int) else math.inf for length in lengths)
