"""Rules for indexing. GATHER and SCATTER move whole rows of a table, which must be in range."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxguard.tosa._lowering.builder import Tensor
from jaxguard.tosa._lowering.constants import stand_in
from jaxguard.tosa._lowering.linear import group_axes
from jaxguard.tosa._lowering.natives import NotLowerableError, Rewrite, operator

_CHECKED = lax.GatherScatterMode.FILL_OR_DROP
_MOST_AXES = 32


def take_rows(table: Array, rows: Array) -> Array:
    """`table[n, rows[n, w]]`, for a table of rank 3."""
    if table.dtype == bool:
        return take_rows(table.astype(np.int8), rows).astype(bool)
    return operator("GATHER", table, rows, shape=(*rows.shape, table.shape[2]))


def put_rows(table: Array, rows: Array, updates: Array) -> Array:
    """`table` with `updates[n, w]` at `[n, rows[n, w]]`. No row may come twice."""
    if table.dtype == bool:
        return put_rows(table.astype(np.int8), rows, updates.astype(np.int8)).astype(bool)
    return operator("SCATTER", table, rows, updates, shape=table.shape)


@dataclasses.dataclass(frozen=True)
class _RowTable:
    """The slices of a gather or a scatter, as rows of a table.

    The operand's batching axes become the table's first axis, the axes that a slice spans in full
    its last, and the others its rows. The fields after the operand's `shape` are JAX's dimension
    numbers, in their order.
    """

    shape: Sequence[int]
    window_places: Sequence[int]
    collapsed: Sequence[int]
    indexed: Sequence[int]
    batching: Sequence[int]
    index_batching: Sequence[int]

    @property
    def window_axes(self) -> list[int]:
        return [a for a in range(len(self.shape)) if a not in (*self.collapsed, *self.batching)]

    def groups(self, sizes: Sequence[int]) -> tuple[Sequence[int], list[int], list[int]]:
        """The operand's axes that make up each of the table's three, for slices of these sizes."""
        others = [axis for axis in range(len(self.shape)) if axis not in self.batching]
        whole = [a for a in others if a not in self.indexed and sizes[a] == self.shape[a]]
        return self.batching, [axis for axis in others if axis not in whole], whole

    def rows(self, indices: Array, sizes: Sequence[int]) -> tuple[Array, Array]:
        """The rows of each slice once it is clamped into range, and whether it was in range."""
        starts = group_axes(indices, *self._index_groups(indices), [indices.ndim - 1])
        first = jnp.zeros((*starts.shape[:2], 1), np.int32)
        in_range, offsets = jnp.ones_like(first, bool), np.zeros(1, np.int32)
        _, row_axes, _ = self.groups(sizes)
        for axis in row_axes:
            first *= self.shape[axis]
            offsets = np.add.outer(offsets * self.shape[axis], range(sizes[axis])).ravel()
            if axis in self.indexed:
                start = starts[..., self.indexed.index(axis), None].astype(np.int32)
                clamped = jnp.clip(start, 0, self.shape[axis] - sizes[axis])
                first, in_range = first + clamped, in_range & (clamped == start)
        rows = first + offsets.astype(np.int32)
        in_range = jnp.broadcast_to(in_range, rows.shape)
        return rows.reshape(len(rows), -1), in_range.reshape(len(rows), -1)

    def order(self, indices: Array, sizes: Sequence[int]) -> list[int]:
        """The axes of the array of slices, in the order in which the table's rows hold them."""
        rank = indices.ndim - 1 + len(self.window_places)
        batch_places = [place for place in range(rank) if place not in self.window_places]
        window_place = dict(zip(self.window_axes, self.window_places, strict=True))
        axes = itertools.chain(*self.groups(sizes))
        batch = [batch_places[axis] for axis in itertools.chain(*self._index_groups(indices))]
        return batch + [window_place[axis] for axis in axes if axis in window_place]

    def sizes(self, updates_shape: Sequence[int]) -> list[int]:
        """The extent of a scatter's slices along each axis of its operand."""
        window = dict(zip(self.window_axes, self.window_places, strict=True))
        return [updates_shape[window[a]] if a in window else 1 for a in range(len(self.shape))]

    def are_apart(
        self, indices: Any, known: Mapping[int, Any], sizes: Sequence[int], clips: bool
    ) -> bool:
        """Whether the `known` columns of the indices alone keep all slices from meeting."""
        groups = self._index_groups(indices)
        grid = [math.prod(indices.shape[axis] for axis in group) for group in groups]
        # Number the cells that each slice covers, over its batch and the axes that are known.
        cells = np.broadcast_to(np.arange(grid[0])[:, None, None], (*grid, 1))
        is_written = np.ones(grid, bool)
        for column, values in known.items():
            axis = self.indexed[column]
            whole: Any = np.broadcast_to(values, indices.shape[:-1])
            start = group_axes(whole, *groups).astype(int)
            clamped = np.clip(start, 0, self.shape[axis] - sizes[axis])
            is_written &= clips | (clamped == start)
            covered = clamped[..., None, None] + np.arange(sizes[axis])
            cells = (cells[..., None] * self.shape[axis] + covered).reshape(*grid, -1)
        written = cells[is_written]
        return len(np.unique(written)) == len(written.flat)

    def _index_groups(self, indices: Array) -> tuple[Sequence[int], list[int]]:
        others = [axis for axis in range(indices.ndim - 1) if axis not in self.index_batching]
        return self.index_batching, others


def _gather(x: Array, indices: Array, *, slice_sizes: Sequence[int], **params: Any) -> Array:
    slices = _RowTable(x.shape, *params["dimension_numbers"])
    rows, in_range = slices.rows(indices, slice_sizes)
    taken = take_rows(group_axes(x, *slices.groups(slice_sizes)), rows)
    if params["mode"] == _CHECKED:
        taken = jnp.where(in_range[..., None], taken, np.asarray(params["fill_value"], x.dtype))
    elif params["mode"] == lax.GatherScatterMode.ONE_HOT:
        raise NotLowerableError("gather in the mode one_hot")
    shape = list(indices.shape[:-1])
    for place, axis in zip(slices.window_places, slices.window_axes, strict=True):
        shape.insert(place, slice_sizes[axis])
    return _ungroup(taken, shape, slices.order(indices, slice_sizes))


def with_columns(eqn: JaxprEqn, parts: Sequence[Tensor], joined: Tensor) -> Tensor:
    """The result of a concatenation, with its constant columns.

    JAX builds indices by concatenating columns. Those of `x.at[rows, labels]` differ if the
    constant `rows` do.
    """
    # An index has one entry for each axis, so a longer row cannot be one.
    joins_columns = eqn.params["dimension"] == len(joined.shape) - 1
    if not joins_columns or joined.shape[-1] > _MOST_AXES:
        return joined
    widths = [stand_in(atom.aval).shape[-1] for atom in eqn.invars]
    return dataclasses.replace(joined, columns=_constant_columns(parts, widths))


def _constant_columns(parts: Sequence[Tensor], widths: Sequence[int]) -> dict[int, Any]:
    columns: dict[int, Any] = {}
    start = 0
    for part, width in zip(parts, widths, strict=True):
        if part.is_constant:
            values = np.broadcast_to(part.value, (*part.shape[:-1], width))
            columns |= dict(enumerate(np.moveaxis(values, -1, 0), start))
        start += width
    return columns


def refuse_repeats(eqn: JaxprEqn, indices: Tensor) -> None:
    """TOSA leaves a SCATTER undefined if it writes a row twice."""
    clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    if eqn.params["unique_indices"] and not clips:  # Clipping can make distinct indices equal.
        return
    x, full_indices, updates = (atom.aval for atom in eqn.invars)
    slices = _RowTable(stand_in(x).shape, *eqn.params["dimension_numbers"])
    known = indices.columns or _constant_columns([indices], [len(slices.indexed)])
    if not slices.are_apart(full_indices, known, slices.sizes(stand_in(updates).shape), clips):
        raise NotLowerableError("scatter whose indices may repeat; pass unique_indices=True if not")


def _scatter(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    combine: Callable[[Array, Array], Array] | None = None,
    **params: Any,
) -> Array:
    slices = _RowTable(x.shape, *params["dimension_numbers"])
    sizes = slices.sizes(updates.shape)
    groups, clips = slices.groups(sizes), params["mode"] == lax.GatherScatterMode.CLIP
    table = group_axes(x, *groups)
    rows, in_range = slices.rows(indices, sizes)
    updates = updates.transpose(slices.order(indices, sizes)).reshape(*rows.shape, -1)
    if combine:
        updates = combine(take_rows(table, rows), updates)
    if clips:
        table = put_rows(table, rows, updates)
    else:  # Each update that is dropped goes to a spare row of its own.
        count = table.shape[1]
        rows = jnp.where(in_range, rows, count + np.arange(rows.shape[1], dtype=np.int32))
        table = put_rows(jnp.concatenate([table, updates], 1), rows, updates)[:, :count]
    return _ungroup(table, x.shape, list(itertools.chain(*groups)))


def _assign(*operands: Array, update_jaxpr: Any, **params: Any) -> Array:
    if update_jaxpr is not None and update_jaxpr.eqns:
        raise NotLowerableError("scatter that applies a function")
    return _scatter(*operands, **params)


def _ungroup(x: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _one_slice(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, Any]:
    """The index and the dimension numbers of a dynamic slice, as a gather or a scatter."""
    moving = tuple(axis for axis in range(x.ndim) if sizes[axis] < x.shape[axis])
    return jnp.stack([starts[axis] for axis in moving]), (tuple(range(x.ndim)), (), moving)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    if slice_sizes == x.shape:
        return x
    index, numbers = _one_slice(x, starts, slice_sizes)
    return lax.gather(x, index, lax.GatherDimensionNumbers(*numbers), slice_sizes, mode="clip")


def _dynamic_update(x: Array, update: Array, *starts: Array) -> Array:
    if update.shape == x.shape:
        return update
    index, numbers = _one_slice(x, starts, update.shape)
    return lax.scatter(x, index, update, lax.ScatterDimensionNumbers(*numbers), mode="clip")


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = itertools.accumulate(sizes, initial=0)
    return [lax.slice_in_dim(x, a, b, axis=axis) for a, b in itertools.pairwise(ends)]


def pad_with_variable(x: Array, fill: Array, *, padding_config: Any) -> Array:
    """PAD takes only a constant."""
    inside = lax.pad(jnp.ones_like(x, bool), False, padding_config)
    return jnp.where(inside, lax.pad(x, np.zeros((), x.dtype), padding_config), fill)


REWRITES: dict[str, Rewrite] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
    "gather": _gather,
    "scatter": _assign,
    "scatter-add": functools.partial(_scatter, combine=lax.add),
    "scatter-max": functools.partial(_scatter, combine=lax.max),
    "scatter-min": functools.partial(_scatter, combine=lax.min),
    "scatter-mul": functools.partial(_scatter, combine=lax.mul),
    "scatter-sub": functools.partial(_scatter, combine=lax.sub),
    "split": _split,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])
    ],
}
